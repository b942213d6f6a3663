/// What a request wants of a model. A model that cannot do it refuses the request, and says what it can do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// A language model generates text, and a classifier gives its labels.
    #[default]
    Predict,
    /// The prompt's vector, in [`End::embedding`](crate::End::embedding).
    Embed(EmbedOptions),
    /// How well the document of a [`Prompt::Pair`](crate::Prompt::Pair) answers its query. The score is the one
    /// [`Label`](crate::Label) of the [`End`](crate::End).
    Rerank,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EmbedOptions {
    /// Whether the vector is scaled to length 1. `None` is the model's own choice.
    pub normalize: Option<bool>,
    /// Keeps only the first dimensions, before any normalising.
    pub dimensions: Option<usize>,
}
