//! Puts a model on GPUs or on the CPU: `--device`.

use tailrace_fetch::HubSettings;
use tailrace_gpu::{Gpus, Search};
use tailrace_model::{Error, Loaded, Model, Options, Shards, Survey};

use crate::log::note;

#[derive(Clone, Copy)]
pub(crate) enum Device {
    Auto,
    Cpu,
    Cuda,
}

fn find_gpus() -> Result<Gpus, Error> {
    let kernel_cache = HubSettings::from_env().own_cache.join("kernels");
    Gpus::find(Search::from_env(), Some(kernel_cache))
}

impl Device {
    pub fn parse(name: Option<&str>) -> Result<Self, String> {
        match name.map_or("auto".to_owned(), |name| name.trim().to_lowercase()).as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" | "gpu" => Ok(Self::Cuda),
            other if other.starts_with("cuda:") => {
                Err(format!("--device cuda takes no number, and got `{other}`; choose GPUs with CUDA_VISIBLE_DEVICES"))
            }
            other => Err(format!("--device must be auto, cpu or cuda; got `{other}`")),
        }
    }

    /// Does some work on GPUs or on the CPU, as this says.
    fn choose<T>(
        self,
        on_gpus: impl Fn() -> Result<T, Error>,
        on_cpu: impl Fn() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let result = match self {
            Self::Cpu => return on_cpu(),
            Self::Auto | Self::Cuda => on_gpus(),
        };
        match (self, result) {
            (Self::Auto, Err(Error::NoDevice(_))) => on_cpu(),
            (Self::Auto, Err(Error::UnfitDevice(cause))) => {
                note(format_args!("WARNING: the GPU is NOT in use, and the CPU is far slower: {cause}"));
                on_cpu()
            }
            // Whoever has a GPU that is broken would rather hear of it than be served by its host.
            (_, Err(Error::NoDevice(cause) | Error::UnfitDevice(cause) | Error::Device(cause))) => {
                Err(Error::Device(format!("{cause}; --device cpu runs without a GPU")))
            }
            (_, result) => result,
        }
    }

    pub fn survey(self, model: &Model, options: &Options) -> Result<Survey, Error> {
        // A look at a model serves nobody slowly, and a running server may have the GPU to itself.
        let as_unfit = |error| if let Error::Device(cause) = error { Error::UnfitDevice(cause) } else { error };
        let on_gpus = || find_gpus().and_then(|gpus| model.survey_on(&gpus, options)).map_err(as_unfit);
        self.choose(on_gpus, || model.survey(options))
    }

    pub fn load(self, model: &Model, draft: Option<&Model>, options: &Options) -> Result<Loaded, Error> {
        let loaded =
            self.choose(|| model.load_on(&find_gpus()?, draft, options), || model.load_with_draft(draft, options))?;
        let placement = loaded.model.placement();
        if let Shards::AtMost(asked) = options.shards
            && placement.shards < asked.get()
        {
            // The message leaves out `asked`, because LMI's `max` arrives as a number that nobody wrote.
            let reason = if placement.is_on_gpu { "the number of GPUs" } else { "because a CPU is one device" };
            note(format_args!("The tensor-parallel degree is {}, {reason}", placement.shards));
        }
        Ok(loaded)
    }
}
