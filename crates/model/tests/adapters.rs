//! LoRA adapters against PEFT, on the tiny checkpoints. `tests/reference/lora.py` writes them.

mod support;

use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Dtype, TensorView};
use serde_json::{Value, json};
use support::{Logits, largest_difference, open, read_json, relative_error, run, run_adapted, source, tiny, tokens};
use tailrace_backend::{AdapterWeights, Backend, Batch, Output, Want};
use tailrace_checkpoint::Adapter;
use tailrace_model::{Isa, Model, Options, Precision, Shards};
use tempfile::TempDir;

const BASES: [&str; 10] =
    ["f32-biased", "bf16-tied", "phi3", "gpt2", "gptj", "gpt_neox", "lfm2", "gemma4", "qwen3_5", "deepseek_v3"];

fn adapter(base: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/adapters").join(base)
}

fn gguf(base: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/formats/gguf/{base}.gguf"))
}

fn load(base: &Path, adapter: &Path, options: Options) -> (Box<dyn Backend>, AdapterWeights) {
    let loaded = open(base)
        .unwrap()
        .load_with_draft(None, &Options { context: Some(300), kv_cache_bytes: Some(8 << 20), ..options })
        .unwrap();
    (loaded.model, loaded.adapter_loader.load(adapter).unwrap().0)
}

fn adapted_logits(base: &Path, adapter: &Path, options: Options, tokens: &[u32]) -> Logits {
    let (mut backend, weights) = load(base, adapter, options);
    run_adapted(&mut *backend, &[tokens], &[Some(&weights)], || 100).remove(0)
}

fn merged(base: &Path, adapter: &Path) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let model = Model::open(source(base).unwrap().with_adapter(Adapter::local(adapter).unwrap()).unwrap()).unwrap();
    model.compile(folder.path(), &Options::default(), &mut |_, _| ()).unwrap();
    folder
}

fn assert_matches_peft(base: &str, logits: impl FnOnce(&[u32]) -> Logits) {
    support::assert_matches(&adapter(base).join("expected.json"), Isa::best(), logits);
}

/// A copy of an adapter, with these settings replaced.
fn edited(base: &str, changes: Value) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    fs::copy(adapter(base).join("adapter_model.safetensors"), copy.path().join("adapter_model.safetensors")).unwrap();
    let mut config = read_json(&adapter(base).join("adapter_config.json"));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(copy.path().join("adapter_config.json"), config.to_string()).unwrap();
    copy
}

/// An adapter of rank 2 for these layers, each with its outputs and inputs. Every weight is `value(index)`.
fn made_up(layers: &[(String, [usize; 2])], value: impl Fn(usize) -> f32) -> TempDir {
    let folder = edited("phi3", json!({"r": 2}));
    let mut tensors = Vec::new();
    for (name, [outputs, inputs]) in layers {
        for (factor, shape) in [("A", [2, *inputs]), ("B", [*outputs, 2])] {
            let values = (0..shape[0] * shape[1]).map(|index| value(index + 1000 * tensors.len()));
            let bytes = Vec::from_iter(values.flat_map(f32::to_le_bytes));
            tensors.push((format!("base_model.model.{name}.lora_{factor}.weight"), shape, bytes));
        }
    }
    let views =
        tensors.iter().map(|(name, shape, bytes)| (name, TensorView::new(Dtype::F32, shape.to_vec(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &folder.path().join("adapter_model.safetensors")).unwrap();
    folder
}

#[test]
fn an_adapter_gives_pefts_logits_whole_and_in_shards() {
    for base in BASES {
        for shards in [1, 3] {
            let options = Options { shards: Shards::Exactly(NonZero::new(shards).unwrap()), ..Options::default() };
            assert_matches_peft(base, |tokens| adapted_logits(&tiny(base), &adapter(base), options, tokens));
        }
    }
}

#[test]
fn compiling_merges_an_adapter() {
    for base in BASES {
        let compiled = merged(&tiny(base), &adapter(base));
        let mut backend = support::load(compiled.path(), Options::default()).unwrap();
        assert_matches_peft(base, |tokens| run(&mut *backend, &[tokens], || 100).remove(0));
    }
}

#[test]
fn an_encoders_adapter_reaches_its_head() {
    let expected = read_json(&adapter("bert").join("expected.json"));
    let tokens: Vec<u32> = serde_json::from_value(expected["tokens"].clone()).unwrap();
    let (mut backend, weights) = load(&tiny("bert"), &adapter("bert"), Options::default());
    let mut batch = Batch::new(backend.capacity());
    for (blocks, adapter) in [([0, 1, 2], None), ([3, 4, 5], Some(&weights))] {
        let wants = [Want::Logits].into_iter().chain(std::iter::repeat(Want::Nothing));
        batch.push_with_blocks(0, &blocks, tokens[..37].iter().copied().zip(wants));
        batch.set_adapter(adapter);
    }
    let mut logits = [Vec::new(), Vec::new()];
    let mut keep = |row: usize, output: Output<'_>| {
        let Output::Logits(output) = output else { panic!("{output:?}") };
        logits[row / 37] = vec![output.values.to_vec()];
    };
    backend.step_serially(&batch, &mut keep).unwrap();
    let theirs = vec![serde_json::from_value(expected["logits"]["36"].clone()).unwrap()];
    assert!(largest_difference(&logits[1], &theirs) < 0.003 && largest_difference(&logits[0], &theirs) > 0.03);
}

#[test]
fn a_sequence_has_the_same_bits_whatever_adapters_share_its_batch() {
    let tokens = &tokens()[..60];
    for base in ["f32-biased", "gemma4", "deepseek_v3"] {
        let stronger = edited(base, json!({"lora_alpha": 11}));
        let loaded = open(&tiny(base))
            .unwrap()
            .load_with_draft(None, &Options { context: Some(320), ..Options::default() })
            .unwrap();
        let (mut backend, loader) = (loaded.model, loaded.adapter_loader);
        let [(first, first_digest), (second, second_digest)] =
            [&*adapter(base), stronger.path()].map(|it| loader.load(it).unwrap());
        assert_ne!(first_digest, second_digest);

        let adapters = [Some(&first), None, Some(&second), Some(&first)];
        let mut chunks = [1, 7, 1, 30, 2].into_iter().cycle();
        let together = run_adapted(&mut *backend, &[tokens; 4], &adapters, || chunks.next().unwrap());
        for (adapter, together) in adapters.iter().zip(&together) {
            assert!(run_adapted(&mut *backend, &[tokens], &[*adapter], || 60)[0] == *together, "{base}");
        }
        assert!(together[0] != together[1] && together[0] != together[2]);
        for isa in Isa::available().filter(|isa| !isa.rounds_to_bf16()) {
            let options = Options { isa: Some(isa), threads: 5, ..Options::default() };
            assert!(adapted_logits(&tiny(base), &adapter(base), options, tokens) == together[0], "{base} on {isa}");
        }
    }
}

#[test]
fn an_adapter_applies_over_quantised_weights() {
    let (base, tokens) = ("bf16-tied", &tokens()[..40]);
    let exact = adapted_logits(&tiny(base), &adapter(base), Options::default(), tokens);
    // Four bits are coarse for so small a model, and leave an error of their own that is as large as the update.
    for (precision, share) in [(Precision::Bf16, 0.1), (Precision::Int8, 0.2), (Precision::Int4, 0.8)] {
        let options = Options { precision: Some(precision), ..Options::default() };
        let plain = support::logits_with(&tiny(base), options.clone()).unwrap();
        let adapted = adapted_logits(&tiny(base), &adapter(base), options, tokens);
        assert!(relative_error(&adapted, &exact) < share * relative_error(&plain, &exact), "{precision}");
    }
}

#[test]
fn an_adapter_applies_over_a_gguf_file_of_its_base() {
    for base in ["phi3", "gemma4"] {
        assert_matches_peft(base, |tokens| adapted_logits(&gguf(base), &adapter(base), support::exact(), tokens));
    }
}

/// llama.cpp's converter interleaves the rows of the queries and keys for Llama and its relatives.
#[test]
fn an_adapter_follows_the_rows_that_a_gguf_file_reorders() {
    let config = read_json(&tiny("granite").join("config.json"));
    let [hidden, heads, kv_heads] =
        ["hidden_size", "num_attention_heads", "num_key_value_heads"].map(|key| config[key].as_u64().unwrap() as usize);
    let head_dim = config["head_dim"].as_u64().map_or(hidden / heads, |it| it as usize);
    let layers = [("q_proj", heads), ("k_proj", kv_heads)]
        .map(|(name, heads)| (format!("model.layers.0.self_attn.{name}"), [heads * head_dim, hidden]));
    let update = made_up(&layers, |index| (index * 37 % 23) as f32 / 25.0 - 0.4);

    let [ours, reference] = [gguf("granite"), tiny("granite")]
        .map(|base| adapted_logits(&base, update.path(), support::exact(), &tokens()[..40]));
    let plain = support::logits_of(&tiny("granite")).unwrap();
    assert!(largest_difference(&ours, &reference) < 0.003 && largest_difference(&plain, &reference) > 0.1);
}

/// PEFT no longer names single experts, so the weights that compiling merges are the reference.
#[test]
fn an_adapter_of_single_experts_equals_its_merged_weights() {
    let config = read_json(&tiny("qwen3_moe").join("config.json"));
    let [hidden, size] = ["hidden_size", "moe_intermediate_size"].map(|key| config[key].as_u64().unwrap() as usize);
    let shapes = [("gate_proj", [size, hidden]), ("up_proj", [size, hidden]), ("down_proj", [hidden, size])];
    let of_expert = |expert| shapes.map(|(name, shape)| (format!("model.layers.1.mlp.experts.{expert}.{name}"), shape));
    let experts = made_up(&[0, 2, 3].map(of_expert).concat(), |index| (index * 37 % 23) as f32 / 50.0 - 0.2);

    let ours = adapted_logits(&tiny("qwen3_moe"), experts.path(), Options::default(), &tokens()[..40]);
    let reference = support::logits_of(merged(&tiny("qwen3_moe"), experts.path()).path()).unwrap();
    let plain = support::logits_of(&tiny("qwen3_moe")).unwrap();
    assert!(largest_difference(&ours, &reference) < 0.003 && largest_difference(&plain, &reference) > 0.1);
}

#[test]
fn what_is_not_a_lora_of_this_model_is_refused_by_name() {
    let loader = open(&tiny("phi3")).unwrap().load_with_draft(None, &Options::default()).unwrap().adapter_loader;
    let output = |shape| [("model.layers.0.self_attn.o_proj".to_owned(), shape)];
    for (folder, cause) in [
        (edited("phi3", json!({"peft_type": "IA3"})), "IA3"),
        (edited("phi3", json!({"peft_type": "lora"})), r#""lora", and only "LORA""#),
        (edited("phi3", json!({"use_dora": true})), "DoRA"),
        (edited("phi3", json!({"bias": "all"})), "trained biases"),
        (edited("phi3", json!({"modules_to_save": ["lm_head"]})), "modules_to_save"),
        (edited("phi3", json!({"init_lora_weights": "pissa_niter_4"})), "pissa"),
        (edited("phi3", json!({"r": 5})), "rank 5"),
        (edited("phi3", json!({"rank_pattern": {"(": 4}})), "rank_pattern"),
        (edited("gpt2", json!({})), "use it with tiny/gpt2"),
        (made_up(&output([32, 33]), |_| 0.0), "is for another model"),
        (made_up(&[], |_| 0.0), "no weights"),
    ] {
        let error = loader.inspect(folder.path()).unwrap_err().0;
        assert!(error.contains(cause) && !error.contains('\n'), "{error}");
    }
    let error = loader.load(made_up(&output([32, 32]), |_| f32::NAN).path()).err().unwrap().0;
    assert!(error.contains("not finite"), "{error}");
}
