//! Divergences and their gradient on the GPU.

use super::Divergences;
use super::planes::{Models, Plane};
use crate::base::batch::expect_bytes;
use crate::cuda::args::kernel_struct;
use crate::cuda::{DeviceMemory, Gpu, Stream};
use crate::ops::logits::cuda::{LogitsArgs, ROW_BLOCK};
use crate::ops::probe::Op;
use crate::{HostLogits, Logits, OnInvalid, Result, Side};

kernel_struct! {
    struct DivergenceArgs {
        first: LogitsArgs,
        second: LogitsArgs,
    }
}

kernel_struct! {
    struct GradientArgs {
        student: LogitsArgs,
        teacher: LogitsArgs,
        weights: u64,
        gradient: u64,
        has_teacher: u32,
    }
}

impl<'a> Models<DeviceMemory<'a>> {
    /// Each side's arguments, with its planes of `results` as the output. A student alone stands in for the teacher.
    fn args(&self, results: DeviceMemory) -> Result<[LogitsArgs; 2]> {
        let of = |logits: &Logits<DeviceMemory>, side| {
            let start = Plane::Logprob.range(side, logits.positions()).start * size_of::<f32>();
            LogitsArgs::new(logits, results.slice(start..results.len))
        };
        let student = of(&self.student, Side::Student)?;
        Ok([student, self.teacher.map_or(Ok(student), |teacher| of(&teacher, Side::Teacher))?])
    }

    fn memories(&self) -> impl Iterator<Item = DeviceMemory<'a>> {
        self.student.memories().chain(self.teacher.map(|teacher| teacher.memory))
    }
}

impl Stream {
    /// [`token_divergences`](crate::token_divergences) of logits on this stream's GPU. Waits for the results.
    pub fn token_divergences(
        &self,
        student: &Logits<DeviceMemory>,
        teacher: &Logits<DeviceMemory>,
        on_invalid: OnInvalid,
    ) -> Result<Divergences> {
        student.check_same_tokens(teacher, |a, b| a.address == b.address)?;
        let models = Models::pair(*student, *teacher)?;
        let results = self.alloc(models.result_bytes())?;
        self.enqueue_forward(&models, results.memory())?;
        for (side, logits, logprobs) in models.sides() {
            let logprobs = results.memory().slice(logprobs.start * 4..logprobs.end * 4);
            self.check_logprobs(logits, logprobs, on_invalid).map_err(|error| error.of_side(side))?;
        }
        Divergences::new(student, &self.download(results.memory())?)
    }

    /// Queues [`planes::forward`](crate::planes::forward), and returns without waiting.
    /// [`check_logprobs`](Self::check_logprobs) of a side's log-probs raises its faults.
    pub fn enqueue_forward(&self, models: &Models<DeviceMemory>, results: DeviceMemory) -> Result<()> {
        expect_bytes("results", results.len, models.result_bytes())?;
        let (student, Some(teacher)) = (&models.student, &models.teacher) else {
            return self.enqueue_logprob_planes(&models.student, results);
        };
        self.gpu().trust(Op::Divergences)?;
        self.check_output("results", results, 4)?;
        let [mut first, mut second] = models.args(results)?;
        if student.positions() == 0 {
            return Ok(());
        }
        // The kernel treats its two sides alike, so one order of each pair of types is enough.
        let mut dtypes = [student.dtype, teacher.dtype];
        if (dtypes[0] as u32) < dtypes[1] as u32 {
            (first, second, dtypes) = (second, first, [dtypes[1], dtypes[0]]);
        }
        let kernel = format!("divergence_{}_{}", dtypes[0], dtypes[1]);
        let memories: Vec<_> = models.memories().chain([results]).collect();
        // SAFETY: the logits are checked against their memory, the results were checked above, and the kernel checks each id.
        unsafe { self.launch(&kernel, student.positions(), ROW_BLOCK, &DivergenceArgs { first, second }, &memories) }
    }

    /// Queues [`planes::backward`](crate::planes::backward), and returns without waiting.
    pub fn enqueue_backward(
        &self,
        models: &Models<DeviceMemory>,
        results: DeviceMemory,
        weights: DeviceMemory,
        gradient: DeviceMemory,
    ) -> Result<()> {
        let student = &models.student;
        models.check_backward(results.len, weights.len, gradient.len)?;
        self.gpu().trust(Op::Divergences)?;
        self.check_output("results", results, 4)?;
        self.check_output("weights", weights, 4)?;
        self.check_output("the gradient", gradient, student.dtype.size())?;
        let [student_args, teacher_args] = models.args(results)?;
        if student.positions() == 0 {
            return Ok(());
        }
        let args = GradientArgs {
            student: student_args,
            teacher: teacher_args,
            weights: weights.address,
            gradient: gradient.address,
            has_teacher: models.teacher.is_some().into(),
        };
        let kernel = format!("gradient_{}_{}", student.dtype, models.teacher.unwrap_or(*student).dtype);
        let memories: Vec<_> = models.memories().chain([results, weights, gradient]).collect();
        // SAFETY: the logits are checked against their memory, the rest was checked above, and an id is only compared.
        unsafe { self.launch(&kernel, student.positions(), ROW_BLOCK, &args, &memories) }
    }
}

impl Gpu {
    pub(super) fn divergences_host(
        &'static self,
        student: &HostLogits,
        teacher: &HostLogits,
        results: &mut [f32],
    ) -> Result<()> {
        self.stream_rows(&[*student, *teacher], results, |stream, staged, results| {
            stream.enqueue_forward(&Models::pair(staged[0], staged[1])?, results)
        })
    }
}
