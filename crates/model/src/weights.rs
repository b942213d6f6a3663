//! The matrices and vectors that make up a model, in any form.

use crate::Error;

/// A model's matrices `M` and vectors `V`: first by name, then as found in files, then as a device holds them.
pub(crate) struct Weights<M, V> {
    pub embedding: M,
    pub positions: Option<M>,
    pub token_types: Option<M>,
    pub layers: Vec<Layer<M, V>>,
    pub final_norm: Norm<V>,
    pub pooler: Option<M>,
    /// `None` if it is the embedding.
    pub output: Option<M>,
}

pub(crate) struct Layer<M, V> {
    pub attention_norm: Norm<V>,
    pub qkv: M,
    /// Of each query and each key.
    pub head_norms: Option<[Norm<V>; 2]>,
    pub attention_out: M,
    pub mlp_norm: Norm<V>,
    /// With it, each of `mlps` is an expert. Without it there is one.
    pub router: Option<M>,
    pub mlps: Vec<Mlp<M>>,
    /// Of the results of attention and of the MLP.
    pub result_norms: Option<[Norm<V>; 2]>,
}

pub(crate) struct Mlp<M> {
    pub up: M,
    pub down: M,
}

pub(crate) struct Norm<V> {
    pub weight: V,
    /// With it, this is a layer norm.
    pub bias: Option<V>,
}

/// Takes a model's weights from one form to the next.
pub(crate) trait Convert<M, V> {
    type Matrix;
    type Vector;

    fn matrix(&mut self, matrix: &M) -> Result<Self::Matrix, Error>;
    fn vector(&mut self, vector: &V) -> Result<Self::Vector, Error>;

    fn optional(&mut self, matrix: &Option<M>) -> Result<Option<Self::Matrix>, Error> {
        matrix.as_ref().map(|matrix| self.matrix(matrix)).transpose()
    }

    fn norm(&mut self, Norm { weight, bias }: &Norm<V>) -> Result<Norm<Self::Vector>, Error> {
        Ok(Norm { weight: self.vector(weight)?, bias: bias.as_ref().map(|bias| self.vector(bias)).transpose()? })
    }

    fn norms(&mut self, norms: &Option<[Norm<V>; 2]>) -> Result<Option<[Norm<Self::Vector>; 2]>, Error> {
        norms.as_ref().map(|[first, second]| Ok([self.norm(first)?, self.norm(second)?])).transpose()
    }
}

impl<M, V> Layer<M, V> {
    fn matrices(&self) -> impl Iterator<Item = &M> {
        let mlps = self.mlps.iter().flat_map(|mlp| [&mlp.up, &mlp.down]);
        [&self.qkv, &self.attention_out].into_iter().chain(&self.router).chain(mlps)
    }

    fn convert<C: Convert<M, V>>(&self, with: &mut C) -> Result<Layer<C::Matrix, C::Vector>, Error> {
        let mlp = |with: &mut C, mlp: &Mlp<M>| Ok(Mlp { up: with.matrix(&mlp.up)?, down: with.matrix(&mlp.down)? });
        Ok(Layer {
            attention_norm: with.norm(&self.attention_norm)?,
            qkv: with.matrix(&self.qkv)?,
            head_norms: with.norms(&self.head_norms)?,
            attention_out: with.matrix(&self.attention_out)?,
            mlp_norm: with.norm(&self.mlp_norm)?,
            router: with.optional(&self.router)?,
            mlps: self.mlps.iter().map(|each| mlp(with, each)).collect::<Result<_, Error>>()?,
            result_norms: with.norms(&self.result_norms)?,
        })
    }
}

impl<M, V> Weights<M, V> {
    pub fn matrices(&self) -> impl Iterator<Item = &M> {
        let optional = [&self.positions, &self.token_types, &self.pooler, &self.output].into_iter().flatten();
        self.layers.iter().flat_map(Layer::matrices).chain([&self.embedding]).chain(optional)
    }

    /// Goes in the order of use, so that the end of one matrix prefetches the start of the next.
    pub fn convert<C: Convert<M, V>>(&self, with: &mut C) -> Result<Weights<C::Matrix, C::Vector>, Error> {
        Ok(Weights {
            layers: self.layers.iter().map(|layer| layer.convert(with)).collect::<Result<_, _>>()?,
            final_norm: with.norm(&self.final_norm)?,
            pooler: with.optional(&self.pooler)?,
            output: with.optional(&self.output)?,
            embedding: with.matrix(&self.embedding)?,
            positions: with.optional(&self.positions)?,
            token_types: with.optional(&self.token_types)?,
        })
    }
}
