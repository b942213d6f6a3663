//! A model that is split, against the whole one.

mod support;

use std::num::NonZero;
use std::path::Path;

use serde_json::json;
use support::{
    FAMILIES, Logits, MODELS, assert_as_accurate, classify, largest_difference, load, open, random_llama, run, tiny,
    tokens,
};
use tailrace_model::{Options, Precision, Shards};

const COUNTS: [usize; 3] = [2, 3, 12];
/// Sums in another order differ in their last bits, which now and then rounds a key or a value the other way.
const TOLERANCE: f32 = 0.003;

fn options(shards: usize, precision: Precision) -> Options {
    Options { shards: Shards::Exactly(NonZero::new(shards).unwrap()), precision: Some(precision), ..Options::default() }
}

/// Returns the logits of a prompt and of the steps after it, beside another sequence.
fn logits(folder: &Path, shards: usize, precision: Precision) -> Logits {
    let tokens = tokens();
    let mut backend = load(folder, options(shards, precision)).unwrap();
    assert_eq!(backend.placement().shards, shards);
    let mut chunks = [60, 20].into_iter();
    run(&mut *backend, &[&tokens[..70], &tokens[100..130]], || chunks.next().unwrap_or(1)).concat()
}

#[track_caller]
fn assert_split_like_whole(folder: &Path) {
    let whole = logits(folder, 1, Precision::Exact);
    for shards in COUNTS {
        let difference = largest_difference(&logits(folder, shards, Precision::Exact), &whole);
        assert!(difference < TOLERANCE, "{folder:?}, split {shards} ways: {difference}");
    }
}

#[test]
fn every_family_split_gives_the_logits_of_the_whole() {
    for name in MODELS.into_iter().chain(FAMILIES) {
        assert_split_like_whole(&tiny(name));
    }
}

#[test]
fn classifiers_split_give_the_logits_of_the_whole() {
    for (name, shards) in ["bert", "roberta", "distilbert"].into_iter().zip(COUNTS) {
        let [whole, split] = [1, shards].map(|shards| {
            vec![classify(&mut *load(&tiny(name), options(shards, Precision::Exact)).unwrap(), &[&tokens()[..50]])]
        });
        assert!(largest_difference(&split, &whole) < TOLERANCE, "{name}");
    }
}

#[test]
fn heads_need_not_divide_evenly_in_any_form_of_weights() {
    // Heads of 64 are cut along slabs, and heads of 8 through them.
    for (heads, kv_heads, dim) in [(40, 40, 8), (14, 2, 64)] {
        let sizes = json!({
            "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim,
            "hidden_size": 80, "intermediate_size": 900, "num_hidden_layers": 1,
        });
        let folder = random_llama(sizes);
        let compiled = tempfile::tempdir().unwrap();
        assert_split_like_whole(folder.path());
        open(folder.path()).unwrap().compile(compiled.path(), &options(1, Precision::Int4), &mut |_, _| ()).unwrap();
        let exact = logits(folder.path(), 1, Precision::Exact);
        for (folder, precision) in [(folder.path(), Precision::Int8), (compiled.path(), Precision::Int4)] {
            let whole = logits(folder, 1, precision);
            COUNTS
                .into_iter()
                .for_each(|shards| assert_as_accurate(&logits(folder, shards, precision), &whole, &exact));
        }
    }
}

#[test]
fn a_cpu_is_one_device_unless_told_otherwise() {
    for shards in [Shards::AsNeeded, Shards::AtMost(NonZero::new(12).unwrap())] {
        assert_eq!(load(&tiny(MODELS[0]), Options { shards, ..Options::default() }).unwrap().placement().shards, 1);
    }
}
