//! What each of another server's settings means here.

use std::time::Duration;

use super::entries::{Entry, Server, plain, text};
use super::{LocationKind, ModelLocation, Package, adapters};
use tailrace_checkpoint::Error;

/// Other servers must be told these, which say how a checkpoint is stored and ask for no change to it.
const STORED_FORMATS: [&str; 6] = ["awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "compressed-tensors"];

/// That of `--max-batch`.
const MAX_BATCH: usize = 1024;
/// That of `--tensor-parallel`.
const MAX_SHARDS: usize = 64;
const MAX_COUNT: usize = 1 << 31;

impl Entry {
    fn count(&self) -> Result<usize, Error> {
        let number = text(&self.value).parse::<f64>().ok().filter(|number| number.fract() == 0.0);
        let count = number.map(|number| number as usize).filter(|count| (1..=MAX_COUNT).contains(count));
        count.ok_or_else(|| self.error(format!("must be a whole number above 0; got {}", self.value)))
    }

    fn one_of<T: Copy>(&self, known: &[(&[&str], T)]) -> Result<T, Error> {
        let found = known.iter().find(|(words, _)| words.iter().any(|word| plain(word) == self.word()));
        let all = || Vec::from_iter(known.iter().flat_map(|(words, _)| *words).copied()).join(", ");
        found
            .map(|&(_, value)| value)
            .ok_or_else(|| self.error(format!("is {}, which is not supported; supported: {}", self.value, all())))
    }

    fn flag(&self) -> Result<bool, Error> {
        self.one_of(&[(&["true", "yes", "1"], true), (&["false", "no", "0"], false)])
    }
}

/// A later entry overrides an earlier one. Returns those that say where the model is.
pub(super) fn apply<'a>(entries: &'a [Entry], package: &mut Package) -> Result<Vec<ModelLocation<'a>>, Error> {
    let has = |key: &str| entries.iter().rfind(|entry| entry.key == key).is_some_and(|last| !last.is_off());
    let mut places = Vec::new();
    if entries.iter().any(|entry| entry.server == Server::Lmi) {
        package.dialect = Some(if has("enablestreaming") && !has("rollingbatch") { "lmi-outputs" } else { "lmi" });
    }
    for entry in entries.iter().filter(|entry| !adapters::is_setting(entry)) {
        let place = match entry.key.as_str() {
            "modelid" | "hfmodelid" if entry.server == Server::Tgi => LocationKind::Fallback,
            "modelname" => LocationKind::Fallback,
            "modelid" | "s3url" => LocationKind::Id,
            "modelcheckpointdir" | "checkpointdir" => LocationKind::Checkpoint,
            "modelpath" | "modeldir" | "model" => LocationKind::Path,
            _ => {
                let note = honour(entry, package, has)?.unwrap_or_else(|| pass_over(&entry.key).to_owned());
                package.notes.push(entry.describe(note));
                continue;
            }
        };
        places.push(ModelLocation { entry, kind: place });
    }
    Ok(places)
}

/// Says what the entry did, if anything.
fn honour(entry: &Entry, package: &mut Package, has: impl Fn(&str) -> bool) -> Result<Option<String>, Error> {
    let set = |slot: &mut Option<usize>, most: usize, what: &str| {
        entry.count().map(|count| format!("sets {what} to {}", slot.insert(count.min(most))))
    };
    let is_inner = entry.label.contains('.') && entry.server == Server::TorchServe;
    Ok(Some(match entry.key.as_str() {
        // A handler's own copy yields to TorchServe's, and both to the engine's.
        "batchsize" if is_inner && package.max_batch.is_some() || has("maxnumseqs") && entry.key == "batchsize" => {
            "yields to the other batch size".to_owned()
        }
        "batchsize" if has("rollingbatch") => return Ok(None),
        "batchsize" | "maxnumseqs" | "maxrollingbatchsize" | "maxbatchsize" => {
            set(&mut package.max_batch, MAX_BATCH, "the default of --max-batch")?
        }
        "jobqueuesize" | "maxconcurrentrequests" => {
            set(&mut package.max_queue, MAX_COUNT, "the default of --max-queue")?
        }
        // Later Neuron handlers, which have a limit on new tokens beside it, mean the context.
        "maxlength" if has("maxnewtokens") || has("continuousbatching") => {
            set(&mut package.context, MAX_COUNT, "the default of --context")?
        }
        "maxlength" | "maxnewtokens" => set(&mut package.new_tokens, MAX_COUNT, "the new tokens of a plain prompt")?,
        "maxmodellen" | "npositions" | "maxtotaltokens" => {
            set(&mut package.context, MAX_COUNT, "the default of --context")?
        }
        "tpdegree" | "tensorparalleldegree" | "tensorparallelsize" | "smnumgpus" | "numshard" => {
            if ["max", "-1"].contains(&text(&entry.value).to_lowercase().as_str()) {
                package.tensor_parallel = Some(MAX_SHARDS);
                return Ok(Some("splits the model over all the devices that there are".to_owned()));
            }
            set(&mut package.tensor_parallel, MAX_SHARDS, "the default of --tensor-parallel")?
        }
        "responsetimeout" | "predicttimeout" => {
            let timeout = package.response_timeout.insert(Duration::from_secs(entry.count()? as u64));
            format!("gives each reply, or each record of a stream, {timeout:?}")
        }
        "amp" | "dtype" | "quantize" | "hfmodelquantize" | "quantization" if entry.is_off() => "is off".to_owned(),
        "amp" | "dtype" | "torchdtype" => {
            let exact =
                ["auto", "f32", "fp32", "float32", "f16", "fp16", "float16", "half", "torch.float32", "torch.float16"];
            let weights = entry.one_of(&[
                (&["bf16", "bfloat16", "torch.bfloat16"], Some("bf16")),
                (&exact, None),
                (&["s8", "int8"], Some("int8")),
            ])?;
            package.weights = package.weights.filter(|set| set.starts_with("int")).or(weights);
            weights.map_or("keeps the checkpoint's own values".to_owned(), |weights| {
                format!("sets the default of --weights to {weights}")
            })
        }
        "quantize" | "hfmodelquantize" | "quantization" if entry.one_of(&[(&STORED_FORMATS, ())]).is_ok() => {
            "is not needed: a quantised checkpoint names its own format".to_owned()
        }
        "quantize" | "hfmodelquantize" | "quantization" => {
            let int8 = ["bitsandbytes", "bitsandbytes8", "eetq", "fp8", "static_int8", "smoothquant"];
            let weights = entry
                .one_of(&[(&int8, "int8"), (&["bitsandbytes4", "bitsandbytes-nf4", "bitsandbytes-fp4"], "int4")])?;
            format!(
                "sets the default of --weights to {}, in Tailrace's own quantisation",
                package.weights.insert(weights)
            )
        }
        "revision" | "hfmodelrevision" => {
            format!("sets --revision to {}", package.revision.insert(text(&entry.value)).escape_debug())
        }
        "enableprefixcaching" => {
            format!("turns --prefix-cache {}", if *package.prefix_cache.insert(entry.flag()?) { "on" } else { "off" })
        }
        "servedmodelname" => {
            package.names.extend(
                entry.value.as_array().map_or(std::slice::from_ref(&entry.value), Vec::as_slice).iter().map(text),
            );
            "names the model".to_owned()
        }
        "outputformatter" => {
            let format = entry.one_of(&[(&["json"], "json"), (&["jsonlines"], "jsonlines"), (&["sse"], "sse")])?;
            format!("makes every reply to `inputs` {}", package.lmi_format.insert(format))
        }
        "tgicompat" => {
            package.lmi_is_tgi_compatible = entry.flag()?;
            "is honoured".to_owned()
        }
        "enablestreaming" | "rollingbatch" => format!("gives the dialect {}", package.dialect.unwrap_or("lmi")),
        _ => return Ok(None),
    }))
}

fn pass_over(key: &str) -> &'static str {
    match key {
        "maxbatchdelay" | "continuousbatching" | "asynccommunication" => {
            "is not needed: a request joins the batch at its next step"
        }
        "microbatching" | "microbatchsize" => "is not needed: tokenising runs beside the model anyway",
        "minworkers" | "maxworkers" | "workers" => "is not needed: one copy of the model uses all the cores",
        "parallellevel" | "paralleltype" | "torchrun" | "devicetype" | "deviceids" => {
            "is not used: --device and --tensor-parallel say where the model runs"
        }
        "enablelora" | "maxloras" | "maxcpuloras" | "maxlorarank" => {
            "is not needed: any adapter can be served, within --adapter-memory"
        }
        "maxinputtokens" | "maxinputlength" => "is not used: a prompt may fill the context",
        "entrypoint" | "engine" | "handler" | "trustremotecode" | "hfmodeltrustremotecode" => {
            "is not used: no Python code is run"
        }
        _ => "is not used",
    }
}
