//! The definitions of the divergences and of their gradient, in f64.

use super::planes::{Models, Plane};
use crate::ops::logits::planes::{self, SIDE_PLANES};
use crate::ops::logits::reference::{Softmax, softmax};
use crate::{DType, HostLogits, Side};

/// The mean of `values` under a distribution. An entry with no probability adds nothing, whatever its value.
fn expectation(under: &Softmax, values: impl Iterator<Item = f64>) -> f64 {
    under.logprobs().map(f64::exp).zip(values).filter(|&(p, _)| p > 0.0).map(|(p, value)| p * value).sum()
}

fn entropy(of: &Softmax) -> f64 {
    expectation(of, of.logprobs().map(|logprob| -logprob))
}

fn kl(of: &Softmax, from: &Softmax) -> f64 {
    expectation(of, of.logprobs().zip(from.logprobs()).map(|(own, other)| own - other)).max(0.0)
}

pub(crate) fn forward(student: &HostLogits, teacher: &HostLogits, results: &mut [f32]) {
    planes::fill(student, Some(1), results, |position| {
        let sides = [student, teacher].map(|logits| softmax(logits, position));
        let planes = [0, 1].map(|side| match (&sides[side], &sides[1 - side]) {
            (Ok(None), _) => std::array::from_fn(planes::masked),
            (Err(_), _) => [f32::NAN; SIDE_PLANES],
            (Ok(Some(own)), other) => {
                let kl = if let Ok(Some(other)) = other { kl(own, other) } else { f64::NAN };
                [own.chosen(), own.highest, own.log_sum, entropy(own), kl].map(|value| value as f32)
            }
        });
        bytemuck::cast::<_, [f32; 2 * SIDE_PLANES]>(planes)
    });
}

pub(crate) fn backward(models: &Models<&[u8]>, weights: &[f32], gradient: &mut [u8]) {
    let (dtype, size) = (models.student.dtype, models.student.dtype.size());
    for (position, row) in gradient.chunks_exact_mut(models.student.row_bytes()).enumerate() {
        let Some(derivatives) = derivatives(models, weights, position) else {
            row.fill(0xff); // A NaN in every type.
            continue;
        };
        for (slot, value) in row.chunks_exact_mut(size).zip(derivatives) {
            match dtype {
                DType::BF16 => slot.copy_from_slice(&half::bf16::from_f64(value).to_ne_bytes()),
                DType::F16 => slot.copy_from_slice(&half::f16::from_f64(value).to_ne_bytes()),
                _ => slot.copy_from_slice(&(value as f32).to_ne_bytes()),
            }
        }
    }
}

/// One row of the gradient, or `None` if a result with weight has no derivative.
fn derivatives(models: &Models<&[u8]>, weights: &[f32], position: usize) -> Option<Vec<f64>> {
    let mut row = vec![0.0; models.student.vocab];
    let weighted = [
        (Plane::Logprob, Side::Student),
        (Plane::LogSum, Side::Student),
        (Plane::Entropy, Side::Student),
        (Plane::Kl, Side::Student),
        (Plane::Kl, Side::Teacher),
    ];
    for (plane, side) in weighted {
        let weight = f64::from(models.entry(weights, plane, side, position));
        if weight == 0.0 {
            continue;
        }
        let Some(student) = softmax(&models.student, position).ok()? else { break };
        let teacher = || softmax(models.teacher.as_ref()?, position).ok()?;
        // Each result's derivative by each scaled logit. `p * x` is 0 where p is, whatever x is.
        let times = |logprob: f64, x: f64| if logprob.exp() > 0.0 { logprob.exp() * x } else { 0.0 };
        let own = student.logprobs();
        let derivatives: Vec<f64> = match (plane, side) {
            (Plane::Logprob, _) => {
                let Some(id) = student.id else { continue };
                own.enumerate().map(|(index, own)| f64::from(index == id) - own.exp()).collect()
            }
            (Plane::LogSum, _) => own.map(f64::exp).collect(),
            (Plane::Entropy, _) => {
                let entropy = entropy(&student);
                own.map(|own| times(own, -own - entropy)).collect()
            }
            (_, Side::Student) => {
                let teacher = teacher()?;
                let kl = Some(kl(&student, &teacher)).filter(|&kl| (kl as f32).is_finite())?;
                own.zip(teacher.logprobs()).map(|(own, other)| times(own, own - other - kl)).collect()
            }
            (_, Side::Teacher) => own.zip(teacher()?.logprobs()).map(|(own, other)| own.exp() - other.exp()).collect(),
        };
        for (sum, derivative) in row.iter_mut().zip(derivatives) {
            *sum += weight * derivative / models.student.temperature;
        }
    }
    Some(row)
}
