//! Undoes what llama.cpp's converter does to tensors. It names them by their place in the model, so the spec says which
//! of the checkpoint's each one was.

use std::collections::HashMap;

use tailrace_arch::{Branch, Mlp, ModelSpec, Norm, Op, QkNorm, RowOrder, WeightId, WeightSpec};

use crate::tensors::Named;
use crate::{Config, Error, Tensor};

/// A tensor of the checkpoint, and what the converter did to it.
struct Original {
    /// The name, less `.weight` or `.bias`.
    name: String,
    /// The converter has added this to each value.
    addend: f32,
    order: RowOrder,
}

/// The checkpoint's tensors, by their names in GGUF less `.weight` or `.bias`.
struct Originals<'a> {
    spec: &'a ModelSpec,
    /// The converter has made the RoPE pairs of queries and keys neighbours.
    interleaves_rope: bool,
    by_stem: HashMap<String, Original>,
}

pub(super) fn renamed(metadata: &Config, stored: Named, spec: &ModelSpec) -> Result<Named, Error> {
    let interleaves_rope = metadata.required::<String>("general.architecture")? == "llama";
    let originals = Originals::of(spec, interleaves_rope);
    // The factors of RoPE have gone into the config.
    let weights = stored.into_iter().filter(|(name, _)| !name.starts_with("rope_"));
    let restored = weights.map(|(name, tensor)| {
        let (stem, ending) = name.rsplit_once('.').unwrap_or_default();
        let unknown = || metadata.error(format!("the tensor `{name}` is not supported in this architecture"));
        let original = originals.by_stem.get(stem).ok_or_else(unknown)?;
        Ok((format!("{}.{ending}", original.name), tensor.map(|tensor| original.restore(tensor))))
    });
    restored.collect()
}

impl Original {
    fn restore(&self, tensor: Tensor) -> Tensor {
        let rows = tensor.shape()[0];
        match self.order {
            // A tensor of the wrong shape is refused later, by its name.
            RowOrder::SplitPairs { head_dim, .. } if !rows.is_multiple_of(head_dim) => tensor,
            _ => tensor.in_order(&self.order).plus(-self.addend),
        }
    }
}

impl<'a> Originals<'a> {
    fn of(spec: &'a ModelSpec, interleaves_rope: bool) -> Self {
        let mut originals = Self { spec, interleaves_rope, by_stem: HashMap::new() };
        originals.matrix("", &["token_embd"], spec.input.embedding);
        originals.norm("output_norm".to_owned(), spec.head.norm);
        originals.matrix("", &["output"], spec.head.output);
        let mut layer = 0;
        for branch in spec.blocks.iter().flat_map(|block| &block.branches) {
            originals.branch(&format!("blk.{layer}."), branch);
            // A layer ends with its feed-forward network.
            layer += usize::from(branch.op.cache().is_none());
        }
        originals
    }

    fn branch(&mut self, layer: &str, branch: &Branch) {
        let [pre_norm, post_norm] = match branch.op.cache() {
            Some(_) => ["attn_norm", "post_attention_norm"],
            None => ["ffn_norm", "post_ffw_norm"],
        };
        self.norm(format!("{layer}{pre_norm}"), branch.pre_norm);
        self.norm(format!("{layer}{post_norm}"), branch.post_norm);
        match &branch.op {
            Op::Attention(attention) => {
                match self.spec.matrix(attention.qkv_proj).parts.len() {
                    1 => self.matrix(layer, &["attn_qkv"], attention.qkv_proj),
                    _ => self.matrix(layer, &["attn_q", "attn_k", "attn_v"], attention.qkv_proj),
                }
                let cache = self.spec.paged_cache(attention.cache);
                for stem in ["attn_q", "attn_k"].into_iter().filter(|_| self.interleaves_rope) {
                    let order = RowOrder::SplitPairs { head_dim: cache.heads.dim, rotated: cache.rope.rotated_dims() };
                    self.by_stem.entry(format!("{layer}{stem}")).and_modify(|original| original.order = order);
                }
                if let Some(QkNorm::PerHead([query, key]) | QkNorm::AcrossHeads([query, key])) = attention.qk_norm {
                    self.norm(format!("{layer}attn_q_norm"), Some(query));
                    self.norm(format!("{layer}attn_k_norm"), Some(key));
                }
                self.matrix(layer, &["attn_output"], attention.o_proj);
            }
            Op::Mlp(mlp) => self.mlp(layer, "", mlp),
            Op::Moe(moe) => {
                self.matrix(layer, &["ffn_gate_inp"], moe.router);
                for (index, expert) in moe.experts.iter().enumerate() {
                    self.mlp(layer, &format!(".{index}"), expert);
                }
            }
            // No architecture that is read from GGUF has one.
            _ => {}
        }
    }

    /// `suffix` numbers an expert.
    fn mlp(&mut self, layer: &str, suffix: &str, mlp: &Mlp) {
        let [gate, up, down] = ["ffn_gate", "ffn_up", "ffn_down"].map(|stem| format!("{stem}{suffix}"));
        match &self.spec.matrix(mlp.up_proj).parts[..] {
            [first, second] if first.name != second.name => self.matrix(layer, &[&gate, &up], mlp.up_proj),
            _ => self.matrix(layer, &[&up], mlp.up_proj),
        }
        self.matrix(layer, &[&down], mlp.down_proj);
    }

    /// `stems` are for the matrix's parts.
    fn matrix(&mut self, layer: &str, stems: &[&str], id: WeightId) {
        for (stem, part) in stems.iter().zip(&self.spec.matrix(id).parts) {
            let original = Original { name: part.name.clone(), addend: 0.0, order: RowOrder::AsStored };
            self.by_stem.insert(format!("{layer}{stem}"), original);
        }
    }

    fn norm(&mut self, stem: String, norm: Option<Norm>) {
        if let Some(WeightSpec::Vector(weight)) = norm.map(|norm| &self.spec.weights[norm.weight.0]) {
            let name = weight.name.trim_end_matches(".weight").to_owned();
            self.by_stem.insert(stem, Original { name, addend: weight.addend, order: RowOrder::AsStored });
        }
    }
}
