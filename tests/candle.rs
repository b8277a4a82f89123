//! candle tensors in and out. With the `candle-cuda` feature the same tests need, and use, a real GPU.

use candle_core::{D, DType, Device, IndexOp, Result, Tensor, Var};
use frontier_opd::candle::{Responses, Tensors, response_scores, token_divergences, token_gaps, token_logprobs};
use frontier_opd::{Options, Status};

fn device() -> Result<Device> {
    if cfg!(feature = "candle-cuda") { Device::new_cuda(0) } else { Ok(Device::Cpu) }
}

fn sides() -> Result<(Tensor, Tensor)> {
    let student = Tensor::new(&[[-0.5f32, -2.0, -1.0], [-1.0, -4.0, f32::NAN]], &device()?)?;
    let teacher = Tensor::new(&[[-1.0f32, -1.0, -3.0], [-3.0, -1.0, 9.0]], student.device())?;
    Ok((student, teacher))
}

fn disagreement(tensors: Tensors) -> Result<Vec<f64>> {
    response_scores(&tensors, &Options::default()).unwrap().disagreement.to_vec1()
}

#[test]
fn every_dtype_and_layout() -> Result<()> {
    let (student, teacher) = sides()?;
    let device = student.device();
    for dtype in [DType::F32, DType::BF16, DType::F16, DType::F64] {
        let (student, teacher) = (student.to_dtype(dtype)?, teacher.to_dtype(dtype)?);
        let mask = Tensor::new(&[[1i64, 1, 1], [1, 1, 0]], device)?;
        assert_eq!(disagreement(Tensors::new(&student, &teacher, Some(&mask)))?, [0.5, -0.5]);
        let (lengths, spans) = (Tensor::new(&[3u32, 2], device)?, Tensor::new(&[[0u32, 0, 3], [1, 0, 2]], device)?);
        for responses in [Responses::Lengths(&lengths), Responses::Spans(&spans)] {
            assert_eq!(disagreement(Tensors { responses, ..Tensors::new(&student, &teacher, None) })?, [0.5, -0.5]);
        }
        let [student, teacher, mask] = [student.flatten_all()?, teacher.flatten_all()?, mask.flatten_all()?];
        let responses = Responses::Offsets(&Tensor::new(&[0i64, 3, 6], device)?);
        assert_eq!(disagreement(Tensors { responses, ..Tensors::new(&student, &teacher, Some(&mask)) })?, [0.5, -0.5]);
    }
    Ok(())
}

#[test]
fn sliced_transposed_and_broadcast_views() -> Result<()> {
    let (student, teacher) = sides()?;
    assert_eq!(disagreement(Tensors::new(&student.i((.., 1..2))?, &teacher.i((.., 1..2))?, None))?, [-1.0, -3.0]);
    assert_eq!(disagreement(Tensors::new(&student.t()?.i(..2)?, &teacher.t()?.i(..2)?, None))?, [1.25, -2.0]);
    let repeated = teacher.i((..1, ..2))?.broadcast_as((2, 2))?;
    assert_eq!(disagreement(Tensors::new(&student.i((.., ..2))?, &repeated, None))?, [-0.25, -1.5]);
    Ok(())
}

#[test]
fn gaps_have_the_inputs_shape_and_no_gradient() -> Result<()> {
    let (student, teacher) = sides()?;
    let (student, mask) = (Var::from_tensor(&student)?, Tensor::new(&[[1u8, 0, 1], [0, 0, 0]], teacher.device())?);
    let (gaps, scores) = token_gaps(&Tensors::new(&student, &teacher, Some(&mask)), &Options::default()).unwrap();
    assert_eq!(gaps.to_vec2::<f32>()?, [[0.5, 0.0, 2.0], [0.0; 3]]);
    assert_eq!(scores.status.to_vec1::<u8>()?, [Status::Ok as u8, Status::Empty as u8]);
    assert_eq!(scores.tokens.to_vec1::<u32>()?, [2, 0]);
    assert!(!gaps.track_op() && !scores.agreement.track_op() && gaps.device().same_device(teacher.device()));
    Ok(())
}

#[test]
fn faults_are_named() -> Result<()> {
    let (student, teacher) = sides()?;
    let refusal = |student| response_scores(&Tensors::new(student, &teacher, None), &Options::default()).unwrap_err();
    assert_eq!(refusal(&student).to_string(), "response 1, token 2: student log-prob NaN is not finite");
    let cube = student.unsqueeze(0)?;
    assert!(refusal(&cube).to_string().starts_with("a tensor of shape [1, 2, 3]"));
    Ok(())
}

#[test]
fn logprobs_of_sliced_logits_match_candles_own() -> Result<()> {
    let whole = (Tensor::arange(0f32, 2.0 * 4.0 * 50.0, &device()?)?.sin()? * 5.0)?.reshape((2, 4, 50))?;
    let (logits, ids) = (whole.i((.., ..3, ..47))?, Tensor::new(&[[0u32, 46, 7], [3, 3, 20]], whole.device())?);
    let found = token_logprobs(&logits, &ids, None, 2.0, &Options::default()).unwrap();
    let scaled = (logits.to_dtype(DType::F64)? / 2.0)?;
    let expected = (scaled.gather(&ids.unsqueeze(2)?, 2)?.squeeze(2)? - scaled.log_sum_exp(D::Minus1)?)?;
    let worst = (found.to_dtype(DType::F64)? - expected)?.abs()?.max_all()?.to_scalar::<f64>()?;
    approx::assert_abs_diff_eq!(worst, 0.0, epsilon = 1e-5);
    Ok(())
}

#[test]
fn divergences_of_sliced_logits_match_candles_own() -> Result<()> {
    let angles = Tensor::arange(0f32, 2.0 * 4.0 * 50.0, &device()?)?.reshape((2, 4, 50))?;
    let student = (angles.sin()? * 5.0)?.i((.., ..3, ..47))?;
    let teacher = (angles.cos()? * 3.0)?.to_dtype(DType::BF16)?.i((.., 1.., ..47))?;
    let mask = Tensor::new(&[[1u8, 1, 0], [1, 1, 1]], angles.device())?;
    let found = token_divergences(&student, &teacher, None, Some(&mask), [2.0, 1.0], &Options::default()).unwrap();

    let log_softmax = |logits: Tensor| logits.broadcast_sub(&logits.log_sum_exp(D::Minus1)?.unsqueeze(2)?);
    let (own, other) =
        (log_softmax((student.to_dtype(DType::F64)? / 2.0)?)?, log_softmax(teacher.to_dtype(DType::F64)?)?);
    let active = mask.to_dtype(DType::F64)?;
    let expected = ((own.exp()? * (&own - other)?)?.sum(D::Minus1)? * &active)?;
    let means = (expected.sum(1)? / active.sum(1)?)?;
    for (found, expected) in [(found.reverse_kl.to_dtype(DType::F64)?, expected), (found.mean_kl, means)] {
        approx::assert_abs_diff_eq!((found - expected)?.abs()?.max_all()?.to_scalar::<f64>()?, 0.0, epsilon = 1e-4);
    }
    assert!(found.student_logp.is_none());
    Ok(())
}
