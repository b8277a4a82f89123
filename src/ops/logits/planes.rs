//! How the ops over logits lay out their results: as planes of one f32 a position, end to end.

use std::slice::ChunksMut;

use crate::HostLogits;
use crate::base::threads;

/// A side's planes, in order. The student's come first. A student alone has only the first three.
// Python takes its numbers from here. The kernels have a copy, which the test below holds to this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plane {
    /// The log-prob of the id, or 0 without ids. NaN where this side has a fault.
    Logprob,
    /// The row's highest logit, or one near it.
    Reference,
    /// What makes `(logit - reference) / temperature - log_sum` a log-prob. It is -inf just where the position is masked.
    LogSum,
    /// The entropy.
    Entropy,
    /// The KL of this side from the other: the reverse KL for the student, and the forward KL for the teacher.
    Kl,
}

/// How many planes a student alone has.
pub const LOGPROB_PLANES: usize = Plane::LogSum as usize + 1;
/// How many planes each side of a pair has.
pub const SIDE_PLANES: usize = Plane::Kl as usize + 1;

impl Plane {
    /// Every plane, in order, with the name that its number has in the kernels and in Python.
    pub const NAMED: [(&str, Self); SIDE_PLANES] = [
        ("LOGPROB", Self::Logprob),
        ("REFERENCE", Self::Reference),
        ("LOG_SUM", Self::LogSum),
        ("ENTROPY", Self::Entropy),
        ("KL", Self::Kl),
    ];

    /// Where this plane of `side` lies among results or weights for so many positions.
    pub fn range(self, side: crate::Side, positions: usize) -> std::ops::Range<usize> {
        let index = side as usize * SIDE_PLANES + self as usize;
        index * positions..(index + 1) * positions
    }
}

/// What the plane with this index holds at a masked position.
pub(crate) fn masked(index: usize) -> f32 {
    if index % SIDE_PLANES == Plane::LogSum as usize { f32::NEG_INFINITY } else { 0.0 }
}

/// How many rows a thread takes at once. Waking a thread takes about as long as reading them.
pub(crate) fn rows_a_job(vocab: usize) -> usize {
    (1usize << 17).div_ceil(vocab)
}

/// Fills as many planes as `output` has with each position's `results`, on up to `threads` threads.
pub(crate) fn fill<const N: usize>(
    logits: &HostLogits,
    threads: Option<usize>,
    output: &mut [f32],
    results: impl Fn(usize) -> [f32; N] + Sync,
) {
    let (positions, rows_a_job) = (logits.positions(), rows_a_job(logits.vocab));
    let mut planes = output.chunks_mut(positions.max(1));
    let mut pieces: [ChunksMut<f32>; N] =
        std::array::from_fn(|_| planes.next().unwrap_or_default().chunks_mut(rows_a_job));
    let jobs = (0..positions).step_by(rows_a_job).map(|first| (first, pieces.each_mut().map(Iterator::next)));
    threads::share(threads::count(threads, positions / rows_a_job), jobs, |jobs| {
        for (first, mut pieces) in jobs {
            for position in first..positions.min(first + rows_a_job) {
                for (piece, result) in pieces.iter_mut().flatten().zip(results(position)) {
                    piece[position - first] = result;
                }
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::Plane;

    #[test]
    fn the_kernels_number_the_planes_alike() {
        assert!(Plane::NAMED.iter().enumerate().all(|(number, &(_, plane))| plane as usize == number));
        let declaration = format!("enum Plane {{ {}, SIDE_PLANES }};", Plane::NAMED.map(|(name, _)| name).join(", "));
        assert!(include_str!("../../../kernels/logits.cuh").contains(&declaration), "expected {declaration}");
    }
}
