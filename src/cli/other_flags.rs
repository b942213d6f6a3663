//! Answers a flag of vLLM or llama.cpp with ours.

use Ours::{Advice, Flag};

enum Ours {
    /// It takes the same value.
    Flag(&'static str),
    Advice(&'static str),
}

#[rustfmt::skip]
const FLAGS: &[(&[&str], Ours)] = &[
    (&["--max-model-len", "--ctx-size", "-c"], Flag("--context")),
    (&["--tensor-parallel-size", "-tp"], Flag("--tensor-parallel")),
    (&["--pipeline-parallel-size", "-pp"], Advice("layers are never spread over devices; use --tensor-parallel")),
    (&["--max-num-seqs", "--parallel", "-np"], Flag("--max-batch")),
    (&["--served-model-name", "--alias", "-a"], Flag("--name")),
    (&["--n-predict", "--predict", "-n"], Flag("--max-tokens")),
    (&["--temp"], Flag("--temperature")),
    (&["-t", "--threads-batch", "-tb"], Flag("--threads")),
    (&["-s"], Flag("--seed")),
    (&["--system-prompt", "-sys"], Flag("--system")),
    (&["--chat-template-file"], Flag("--chat-template")),
    (&["--model-draft", "-md", "--speculative-model"], Flag("--speculate")),
    (&["--allowed-origins"], Flag("--allow-origin")),
    (&["--allowed-media-domains"], Flag("--image-host")),
    (&["--uvicorn-log-level"], Flag("--log-level")),
    (&["--kv-cache-memory-bytes"], Flag("--kv-cache")),
    (&["--model", "-m", "--hf-repo", "-hf"], Advice("give the model with no flag, as in: tailrace serve owner/name:Q4_K_M")),
    (&["--prompt", "-p"], Advice("give the prompt after the model, with no flag")),
    (&["--conversation", "-cnv", "--interactive", "-i"], Advice("`tailrace run MODEL` chats if it is given no prompt")),
    (&["--dtype", "--quantization", "-q"], Advice("use --weights, with auto, exact, bf16, int8 or int4; a quantised checkpoint needs no flag")),
    (&["--kv-cache-dtype", "--cache-type-k", "--cache-type-v", "-ctk", "-ctv"], Advice("use --kv, with f16, int16 or int8")),
    (&["--gpu-memory-utilization"], Advice("use --kv-cache with a size, such as 20GiB")),
    (&["--n-gpu-layers", "--gpu-layers", "-ngl"], Advice("use --device, with auto, cpu or cuda; a model is never split between the two")),
    (&["--lora", "--lora-modules", "--enable-lora"], Advice("use --adapter NAME=PATH")),
    (&["--max-loras", "--max-lora-rank"], Advice("adapters are limited only by --adapter-memory")),
    (&["--speculative-config"], Advice("use --speculate, with lookup, mtp, self or a draft model")),
    (&["--limit-mm-per-prompt"], Advice("use --max-images N")),
    (&["--no-enable-prefix-caching"], Advice("use --prefix-cache off")),
    (&["--disable-log-requests", "--log-disable", "--disable-uvicorn-access-log"], Advice("use --log-requests off")),
    (&["--enable-log-requests"], Advice("requests are logged already; --log-requests bodies adds their prompts")),
    (&["--verbose", "-v"], Advice("use --log-level debug")),
    (&["--otlp-traces-endpoint"], Advice("set OTEL_EXPORTER_OTLP_ENDPOINT")),
    (&["--download-dir"], Advice("set HF_HUB_CACHE")),
    (&["--hf-token", "-hft"], Advice("set HF_TOKEN")),
    (&["--enable-prefix-caching", "--enable-chunked-prefill", "--cont-batching", "-cb", "--flash-attn", "-fa", "--jinja", "--metrics"],
        Advice("that is on already; leave it out")),
    (&["--enable-auto-tool-choice", "--tool-call-parser", "--reasoning-parser", "--reasoning-format"],
        Advice("tool calls and reasoning are read as the chat template writes them; leave it out")),
    (&["--embedding", "--embeddings", "--reranking", "--rerank", "--pooling", "--task", "--runner", "--convert"],
        Advice("a model's own files say whether it embeds or reranks; leave it out")),
    (&["--max-num-batched-tokens", "--batch-size", "-b", "--ubatch-size", "-ub"], Advice("steps are sized by their time; leave it out")),
    (&["--trust-remote-code"], Advice("a model's own code is never run; leave it out")),
    (&["--enforce-eager", "--swap-space", "--block-size", "--mlock", "--no-mmap"], Advice("there is no such setting; leave it out")),
];

/// A line for each of their flags among a command's `arguments`. `is_ours` says whether that command has a flag.
pub fn advice(arguments: &[String], is_ours: impl Fn(&str) -> bool) -> Vec<String> {
    let arguments = arguments.split(|argument| argument == "--").next().unwrap_or_default();
    let advise = |(index, argument): (usize, &String)| {
        let (given, value) = argument.split_once('=').map_or((argument.as_str(), None), |(flag, it)| (flag, Some(it)));
        // vLLM takes underscores too.
        let (_, ours) = FLAGS.iter().find(|(theirs, _)| theirs.contains(&given.replace('_', "-").as_str()))?;
        let value = value.or(arguments.get(index + 1).map(String::as_str).filter(|next| !next.starts_with('-')));
        let advice = match ours {
            _ if is_ours(given) => return None,
            Flag(flag) if is_ours(flag) => format!("use {flag} {}", value.unwrap_or("VALUE")),
            Flag(flag) => format!("Tailrace calls it {flag}, which this command does not take"),
            Advice(advice) => (*advice).to_owned(),
        };
        Some(format!("{given} is a flag of vLLM or llama.cpp; {advice}"))
    };
    arguments.iter().enumerate().filter_map(advise).collect()
}
