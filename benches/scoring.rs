//! 65,536 x 512 f32 with a byte mask on the CPU, beside a plain read, candle's tensor operations and the reference.

use std::time::Duration;

use candle_core::{DType as Kind, Device as Place, Tensor};
use frontier_opd::bench::synthetic::{Pattern, Sample};
use frontier_opd::bench::{clock, plain_read, race};
use frontier_opd::{DType, Device, Options, Result, response_scores};

const SHAPE: (usize, usize) = (65_536, 512);

/// The plain formula, with no checks.
fn with_candle([student, teacher, mask]: &[Tensor; 3]) -> Result<[Tensor; 2]> {
    let gaps = mask.where_cond(&(student - teacher)?, &student.zeros_like()?)?;
    let tokens = mask.to_dtype(Kind::F32)?.sum(1)?;
    Ok([(gaps.sum(1)? / &tokens)?, (gaps.abs()?.sum(1)?.neg()? / &tokens)?])
}

fn main() -> Result<()> {
    let sample = Sample::new(42, SHAPE, DType::F32, Pattern::Full, DType::Bool);
    let (batch, arrays) = (sample.batch()?, sample.arrays());
    let (cpu, reference) = (Options::default(), Options::on(Device::Reference));
    let tensor = |bytes, kind| Tensor::from_raw_buffer(bytes, kind, &[SHAPE.0, SHAPE.1], &Place::Cpu);
    let tensors = [tensor(arrays[0], Kind::F32)?, tensor(arrays[1], Kind::F32)?, tensor(arrays[2], Kind::U8)?];

    let expected = response_scores(&batch, &reference)?;
    assert!(response_scores(&batch, &cpu)?.same_bits(&expected));
    let candles = with_candle(&tensors)?[1].to_dtype(Kind::F64)?.to_vec1::<f64>()?;
    approx::assert_abs_diff_eq!(candles[..], expected.agreement[..], epsilon = 1e-4);

    let seconds = race(
        Duration::from_secs(20),
        [
            &mut || clock(|| Ok(plain_read(&arrays, &cpu))),
            &mut || clock(|| response_scores(&batch, &cpu)),
            &mut || clock(|| with_candle(&tensors)),
            &mut || clock(|| response_scores(&batch, &reference)),
        ],
    )?;
    let gigabytes = arrays.iter().map(|array| array.len()).sum::<usize>() as f64 / 1e9;
    println!("65,536 x 512 f32 with a byte mask, on {}", Device::Cpu.describe()?);
    for (name, own) in ["plain read", "frontier-opd", "candle", "reference"].into_iter().zip(seconds) {
        let share = 100.0 * seconds[0] / own;
        println!("{name:<13}{:>9.2} ms{:>8.1} GB/s{share:>7.1}% of the read", own * 1e3, gigabytes / own);
    }
    Ok(())
}
