//! Ends a step: each row's token is drawn on the GPU, and only what was asked for comes back.

use std::ops::Range;

use tailrace_backend::{self as backend, Drawn, Logits, Output, Sink, Want};
use tailrace_kernels::Cpu;
use tailrace_model::Error;

use crate::command_buffer::{CommandBuffer, GpuRows, Scratch};
use crate::kernels::{self, Adjustment, Draw, RESULT_WORDS, Sample, block_threads};

#[derive(Default)]
pub(crate) struct Sampler {
    results: Scratch,
    /// The host's copies of the results, and of the rows that want their logits.
    words: Vec<u32>,
    logits: Vec<f32>,
}

/// One of the CPU's threads, which hand out the rows.
struct Worker {
    index: usize,
    top: Vec<(u32, f32)>,
}

/// See [`tailrace_backend::Device::outputs`].
pub(crate) struct Request<'a> {
    pub wants: &'a [Want],
    pub draws: &'a [backend::Draw],
    pub sequences: &'a [Range<usize>],
}

impl Sampler {
    /// Runs all that has been recorded. A row that is drawn from may have its logits changed.
    pub fn outputs(
        &mut self,
        logits: &GpuRows,
        Request { wants, draws, sequences }: Request<'_>,
        sink: Sink<'_>,
        cpu: &mut Cpu,
        commands: &mut CommandBuffer,
    ) -> Result<(), Error> {
        let (width, stride) = (logits.width(), logits.stride());
        let mut draws = draws.iter();
        let mut num_words = 0;
        let records = Vec::from_iter(wants.iter().map(|&want| {
            let draw = (want == Want::Draw).then(|| draws.next()).flatten();
            let record = draw.map_or(Draw::default(), |draw| record_of(draw, width, commands));
            let first_result = num_words;
            num_words += RESULT_WORDS + 2 * record.num_top;
            Draw { first_result, ..record }
        }));
        let sample = Sample {
            draws: commands.list(records.iter().copied()),
            logits: commands.values(logits),
            results: commands.reserve::<u32>(&mut self.results, num_words.next_power_of_two().max(1 << 14)),
            width,
        };
        commands.launch(kernels::sample, ([wants.len(), 1, 1], block_threads(width, 32, 1024).max(64)), sample);
        commands.run()?;

        let wanted = Vec::from_iter((0..wants.len()).filter(|&row| wants[row] == Want::Logits));
        self.words.resize(num_words, 0);
        self.logits.resize(wanted.len() * stride, 0.0);
        let mut spare = &mut self.logits[..];
        let runs = wanted.chunk_by(|row, next| row + 1 == *next).filter_map(|run| {
            Some((sample.logits.plus::<f32>(run[0] * stride), spare.split_off_mut(..run.len() * stride)?))
        });
        commands.stream.download([(sample.results, &mut self.words[..])])?;
        commands.stream.download(runs)?;

        let mut workers = Vec::from_iter((0..cpu.threads()).map(|index| Worker { index, top: Vec::new() }));
        let hand_out = |Worker { index, top }: &mut Worker, sequence: usize| {
            for row in sequences[sequence].clone() {
                let results = &self.words[records[row].first_result..][..RESULT_WORDS + 2 * records[row].num_top];
                let values = wanted.binary_search(&row).map_or(&[][..], |at| &self.logits[at * stride..][..width]);
                sink(*index, row, output_of(wants[row], results, values, top));
            }
        };
        // Waking other threads pays only if there are logits to sample from.
        match wanted.is_empty() {
            true => (0..sequences.len()).for_each(|sequence| hand_out(&mut workers[0], sequence)),
            false => cpu.run_tasks(&mut workers, sequences.len(), hand_out),
        }
        Ok(())
    }
}

fn record_of(draw: &backend::Draw, vocab_size: usize, commands: &mut CommandBuffer) -> Draw {
    let backend::Draw { edits, filters, given, num_top } = draw;
    let adjustment = |&backend::Adjustment { token, bias, repetition, penalty }| Adjustment {
        token: token as usize,
        bias,
        repetition,
        penalty,
        original: 0.0,
    };
    Draw {
        adjustments: commands.attach(edits.adjustments.iter().map(adjustment)),
        allowed: commands.attach(edits.allowed.iter().copied()),
        uniform: filters.uniform,
        num_adjustments: edits.adjustments.len(),
        is_flat: edits.is_flat,
        is_random: filters.scale.is_some(),
        scale: filters.scale.unwrap_or(0.0),
        top_k: filters.top_k.unwrap_or(0),
        top_p: filters.top_p.unwrap_or(1.0),
        min_p: filters.min_p.unwrap_or(0.0),
        typical_p: filters.typical_p.unwrap_or(1.0),
        is_given: given.is_some(),
        given: given.unwrap_or(0) as usize,
        num_top: vocab_size.min(*num_top),
        first_result: 0,
    }
}

/// Reads one row's results, which `sampling.cu` describes.
fn output_of<'a>(want: Want, results: &[u32], values: &'a [f32], top: &'a mut Vec<(u32, f32)>) -> Output<'a> {
    let (&[token, log_sum_exp, logit, num_likelier], listed) =
        results.split_first_chunk::<RESULT_WORDS>().expect("every row has these");
    let log_sum_exp = f32::from_bits(log_sum_exp);
    let logprob = |logit: u32| f32::from_bits(logit) - log_sum_exp;
    match want {
        _ if !log_sum_exp.is_finite() => Output::NotFinite,
        Want::Logits => Output::Logits(Logits { values, arg_max: token, log_sum_exp }),
        Want::Draw => {
            top.clear();
            top.extend(listed.as_chunks().0.iter().map(|&[id, logit]| (id, logprob(logit))));
            Output::Drawn(Drawn { token, logprob: logprob(logit), num_likelier: num_likelier as usize, top })
        }
        Want::ArgMax | Want::Nothing => Output::ArgMax(token),
    }
}
