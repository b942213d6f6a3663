//! Checks each operation of a device against the CPU's, before a model is trusted to it.
//!
//! The inputs are as small as they can be while each of a GPU's loops repeats, and each of its kernels runs.

mod attention;
mod columns;
mod draws;
mod experts;
mod probe;
mod products;
mod recurrent;

use tailrace_backend::Epilogue;
use tailrace_kernels::{Cpu, Format, Isa, Matrix};

use self::probe::{Finding, MAX_ROWS, Probe, TOLERANCE};
use crate::Error;
use crate::cpu::CpuDevice;
use crate::hardware::Load;

/// `head_dims` are those that the devices have different code for. The error names the first operation that differs.
pub fn check_against_cpu<D: Load>(devices: &mut [D], head_dims: &[usize]) -> Result<(), Error> {
    // Every instruction set that does not round to bf16 gives the same bits.
    let cpu = Cpu::new(Isa::best(), 1)?;
    let mut references = Vec::from_iter(devices.iter().map(|_| CpuDevice::<Matrix>::new(cpu.with_same_threads())));
    let expected = probe_all(&mut references[0], &cpu, head_dims)?;
    for device in devices.iter_mut() {
        compare(&probe_all(device, &cpu, head_dims)?, &expected)?;
    }
    compare(&steps(devices, &cpu)?, &steps(&mut references, &cpu)?)
}

fn probe_all<D: Load>(device: &mut D, cpu: &Cpu, head_dims: &[usize]) -> Result<Vec<Finding>, Error> {
    let mut probe = Probe::new(device, cpu, 0);
    products::check(&mut probe)?;
    columns::check(&mut probe)?;
    experts::check(&mut probe)?;
    attention::check(&mut probe, head_dims)?;
    recurrent::check(&mut probe)?;
    draws::check(&mut probe)?;
    Ok(probe.findings)
}

fn compare(found: &[Finding], expected: &[Finding]) -> Result<(), Error> {
    for (found, Finding { operation, tolerance, values }) in found.iter().zip(expected) {
        let allowed = tolerance * values.iter().fold(0.0, |peak: f32, value| peak.max(value.abs()));
        let mut pairs = found.values.iter().zip(values).enumerate();
        let difference =
            match pairs.find(|(_, (found, expected))| (*found - *expected).abs().total_cmp(&allowed).is_gt()) {
                Some((index, (found, expected))) => format!("its value {index} is {found}, and not {expected}"),
                None if found.values.len() != values.len() => {
                    format!("it has {} values, and not {}", found.values.len(), values.len())
                }
                None => continue,
            };
        return Err(Error::Device(format!("the GPU's result of `{operation}` differs from the CPU's: {difference}")));
    }
    Ok(())
}

/// Runs the same step three times, which a device may by then replay from a recording.
fn steps<D: Load>(devices: &mut [D], cpu: &Cpu) -> Result<Vec<Finding>, Error> {
    const WIDTH: usize = 72;
    let mut shards = Vec::new();
    for (seed, device) in devices.iter_mut().enumerate() {
        let mut probe = Probe::new(device, cpu, seed as u64);
        let matrix = probe.matrix(Format::F16, WIDTH, 8)?;
        let rows = [probe.room(8)?, probe.rows(MAX_ROWS, WIDTH)?];
        probe.device.finish()?;
        shards.push((probe, matrix, rows));
    }
    for step in 0..3 {
        let ids = Vec::from_iter((0..MAX_ROWS).map(|row| ((row + step) % WIDTH) as u32));
        for (probe, matrix, [x, total]) in &mut shards {
            probe.device.embed(matrix, &ids, x);
            probe.device.project(x, matrix, Epilogue::Add, total);
        }
        D::all_reduce(&mut shards, |(probe, _, [_, total])| (probe.device, total));
        D::submit(&mut shards, |(probe, ..)| probe.device);
        shards.iter_mut().try_for_each(|(probe, ..)| probe.device.finish())?;
    }
    shards.iter_mut().try_for_each(|(probe, _, [_, total])| probe.note("steps and sums", TOLERANCE, total))?;
    Ok(shards.into_iter().flat_map(|(probe, ..)| probe.findings).collect())
}
