//! Every family, on one GPU and on two.

use serde_json::json;
use tailrace_model::{Isa, Precision};

use crate::machine::{AMPLE_MIB, Machine, TOLERANCE, assert_like_cpu, exact, logits, options};
use crate::support::{
    CLASSIFIERS, FAMILIES, Logits, MODELS, assert_matches, classify, largest_difference, load, random_llama,
    relative_error, run, tiny, tokens,
};

#[test]
fn every_family_matches_transformers_and_the_cpu_on_one_gpu() {
    let machine = Machine::new(&[AMPLE_MIB]);
    for name in MODELS.into_iter().chain(FAMILIES) {
        let mut backend = machine.load(&tiny(name), exact()).unwrap();
        let whole_prompt = |tokens: &[u32]| run(&mut *backend, &[tokens], || 300).remove(0);
        // Gemma 4 does not scale its scores, so the f16 keys alone take nine tenths of this tolerance, on a CPU too.
        if name != "gemma4" {
            assert_matches(&tiny(name).join("expected.json"), Isa::PORTABLE, whole_prompt);
        }
        assert_like_cpu(&mut *backend, &tiny(name), Precision::Exact);
    }
}

#[test]
fn every_family_matches_the_cpu_on_two_gpus() {
    let machine = Machine::new(&[AMPLE_MIB; 2]);
    MODELS.into_iter().chain(FAMILIES).for_each(|name| machine.assert_like_cpu(&tiny(name), 2, Precision::Exact));
}

#[test]
fn classifiers_match_the_cpu() {
    let machine = Machine::new(&[AMPLE_MIB]);
    let tokens = tokens();
    let texts = [&tokens[9..50], &tokens[..70]];
    for name in CLASSIFIERS {
        let on_gpu = classify(&mut *machine.load(&tiny(name), exact()).unwrap(), &texts);
        let on_cpu = classify(&mut *load(&tiny(name), exact()).unwrap(), &texts);
        assert!(largest_difference(&vec![on_gpu], &vec![on_cpu]) < TOLERANCE, "{name}");
    }
}

#[test]
fn integer_weights_odd_heads_and_a_wide_vocabulary_match_the_cpu() {
    let machine = Machine::new(&[AMPLE_MIB; 3]);
    let llama = |heads, kv_heads, dim, vocabulary| {
        random_llama(json!({
            "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim, "vocab_size": vocabulary,
            "hidden_size": 80, "intermediate_size": 200, "num_hidden_layers": 1,
        }))
    };
    // A matrix this wide takes cuBLAS two calls.
    machine.assert_like_cpu(llama(2, 2, 64, 8300).path(), 1, Precision::Int8);
    machine.assert_like_cpu(llama(7, 1, 64, 70).path(), 3, Precision::Int4);
    // Gemma 4's full attention has heads of 512, and latent attention of 576.
    machine.assert_like_cpu(llama(2, 1, 576, 70).path(), 1, Precision::Exact);
    // One of the GPUs has no head.
    machine.assert_like_cpu(llama(2, 1, 80, 70).path(), 3, Precision::Exact);
}

#[test]
fn a_product_as_deep_as_a_real_models_matches_the_cpu() {
    let machine = Machine::new(&[AMPLE_MIB]);
    let model = random_llama(json!({"hidden_size": 64, "intermediate_size": 5000, "num_hidden_layers": 1}));
    [Precision::Exact, Precision::Int4]
        .into_iter()
        .for_each(|precision| machine.assert_like_cpu(model.path(), 1, precision));
}

#[test]
fn mixtures_and_latent_attention_run_with_integer_weights() {
    let machine = Machine::new(&[AMPLE_MIB]);
    for name in ["mixtral", "deepseek_v3"] {
        let exact = logits(&mut *load(&tiny(name), exact()).unwrap());
        // Rounded weights send a few tokens to other experts, which would decide a mean.
        let median_error = |logits: Logits| {
            let rows = logits.into_iter().zip(&exact);
            let mut errors =
                Vec::from_iter(rows.map(|(ours, exact)| largest_difference(&vec![ours], &vec![exact.clone()])));
            errors.sort_by(f32::total_cmp);
            errors[errors.len() / 2]
        };
        let on_gpu = median_error(logits(&mut *machine.load(&tiny(name), options(1, Precision::Int8)).unwrap()));
        let on_cpu = median_error(logits(&mut *load(&tiny(name), options(1, Precision::Int8)).unwrap()));
        assert!(on_gpu < on_cpu, "{name}: {on_gpu} against {on_cpu}");
    }
}

#[test]
fn sums_in_f16_cost_bf16_little_of_its_accuracy() {
    let machine = Machine::new(&[AMPLE_MIB]);
    for name in ["bf16-tied", "gemma3_text", "qwen3_5"] {
        let exact = logits(&mut *load(&tiny(name), exact()).unwrap());
        let rounded = logits(&mut *machine.load(&tiny(name), options(1, Precision::Bf16)).unwrap());
        // Rounding to bf16 once errs by up to 2^-8.
        let error = relative_error(&rounded, &exact);
        assert!(error < 1.0 / 256.0, "{name}: {error}");
    }
}
