use std::collections::BTreeMap;
use std::ops::RangeInclusive;

const MAX_BIAS: f32 = 100.0;

/// How each token is chosen, in the order in which the controls apply.
///
/// A control that is `None` is as the model's `generation_config.json` suggests, or else off.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Added to the logits of these tokens.
    pub logit_bias: BTreeMap<u32, f32>,
    /// Divides the logit of each token of the prompt and the answer, or multiplies it if it is negative. 1 is off.
    pub repetition_penalty: Option<f32>,
    /// Taken from the logit of each token of the answer, once.
    pub presence_penalty: f32,
    /// Taken from it for each time that the answer has it.
    pub frequency_penalty: f32,
    /// Taken from a token's logit, times its share of the prompt and the answer. This is TGI's frequency penalty.
    pub share_penalty: f32,
    /// Asks for sampling even of a model whose `generation_config.json` says `do_sample: false`, as a temperature or a filter does.
    pub do_sample: bool,
    /// 0 always takes the likeliest token, and 1 is off.
    pub temperature: Option<f32>,
    /// 0 is off.
    pub top_k: Option<usize>,
    /// 1 is off.
    pub top_p: Option<f32>,
    /// 0 is off.
    pub min_p: Option<f32>,
    /// 1 is off.
    pub typical_p: Option<f32>,
    /// `None` draws a fresh one.
    pub seed: Option<u64>,
}

impl Sampling {
    pub fn greedy() -> Self {
        Self { temperature: Some(0.0), ..Self::default() }
    }

    pub fn is_greedy(&self) -> bool {
        self.temperature == Some(0.0)
    }

    pub(crate) fn problem(&self) -> Option<String> {
        let check = |name: &str, value: Option<f32>, range: RangeInclusive<f32>, rule: &str| {
            value.filter(|value| !range.contains(value)).map(|value| format!("`{name}` must be {rule}; got {value}"))
        };
        let share = |name, value| check(name, value, f32::MIN_POSITIVE..=1.0, "above 0 and at most 1");
        let penalty = |name, value| check(name, Some(value), -2.0..=2.0, "from -2 to 2");
        let bias = |&bias| check("logit_bias", Some(bias), -MAX_BIAS..=MAX_BIAS, "from -100 to 100");
        let problems = [
            check("temperature", self.temperature, 0.0..=f32::MAX, "a finite number, 0 or more"),
            check(
                "repetition_penalty",
                self.repetition_penalty,
                f32::MIN_POSITIVE..=f32::MAX,
                "a finite number above 0",
            ),
            check("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            share("top_p", self.top_p),
            share("typical_p", self.typical_p),
            penalty("presence_penalty", self.presence_penalty),
            penalty("frequency_penalty", self.frequency_penalty),
            penalty("frequency_penalty", self.share_penalty),
            self.logit_bias.values().find_map(bias),
        ];
        problems.into_iter().flatten().next()
    }
}
