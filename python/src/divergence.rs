//! The forward and backward passes over logits, as planes, and the means of responses.

use frontier_opd::cuda::{DeviceMemory, Stream};
use frontier_opd::planes::{self, Models};
use frontier_opd::{Batch, DType, Error, OnInvalid, Result, Side};
use numpy::{IntoPyArray, PyArrayMethods};
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::{OrRaise, check_room, exception};
use crate::logits::logits_view;
use crate::placed::{Addressable, Placed};
use crate::route::Route;

/// The arguments that both passes share: `_divergences.Lent`.
#[derive(FromPyObject)]
pub struct Lent<'py> {
    student: Bound<'py, Array>,
    teacher: Option<Bound<'py, Array>>,
    ids: Option<Bound<'py, Array>>,
    mask: Option<Bound<'py, Array>>,
    student_temperature: f64,
    teacher_temperature: f64,
}

/// Those arguments, where the work will run.
struct Inputs<'a> {
    student: Placed<'a>,
    teacher: Option<Placed<'a>>,
    ids: Option<Placed<'a>>,
    mask: Option<Placed<'a>>,
    temperatures: [f64; 2],
}

impl Lent<'_> {
    /// The teacher's logits, the ids and the mask.
    fn others(&self) -> [Option<&Array>; 3] {
        [&self.teacher, &self.ids, &self.mask].map(|array| array.as_ref().map(Bound::get))
    }

    fn place(&self, stream: Option<&Stream>) -> PyResult<Inputs<'_>> {
        let (student, others) = (self.student.get(), self.others());
        let temperatures = [self.student_temperature, self.teacher_temperature];
        let place = || {
            let [teacher, ids, mask] = others.map(|array| array.map(|array| array.place(stream)).transpose());
            Ok(Inputs { student: student.place(stream)?, teacher: teacher?, ids: ids?, mask: mask?, temperatures })
        };
        self.student.py().detach(place).or_raise()
    }
}

impl Inputs<'_> {
    fn models<'a, M: Addressable<'a>>(&'a self) -> Result<Models<M>> {
        let view = |logits, temperature| logits_view(logits, temperature, self.ids.as_ref(), self.mask.as_ref());
        let student = view(&self.student, self.temperatures[0])?;
        match &self.teacher {
            Some(teacher) => Models::pair(student, view(teacher, self.temperatures[1])?),
            None => Ok(Models::alone(student)),
        }
    }

    /// The shape of so many planes.
    fn shape(&self, planes: usize) -> Vec<usize> {
        let logits = &self.student.source.shape;
        [&[planes], &logits[..logits.len() - 1]].concat()
    }

    /// The exception for a side's fault. A student alone is not named.
    fn fault(&self, error: Error, side: Side) -> PyErr {
        exception(error, self.teacher.is_some().then_some(side))
    }

    /// Waits for the results, and raises the first fault.
    fn check(&self, stream: &Stream, results: DeviceMemory, on_invalid: OnInvalid) -> PyResult<()> {
        self.models().or_raise()?.sides().try_for_each(|(side, logits, logprobs)| {
            let logprobs = results.slice(logprobs.start * 4..logprobs.end * 4);
            stream.check_logprobs(logits, logprobs, on_invalid).map_err(|error| self.fault(error, side))
        })
    }
}

/// The planes of a student alone or of a pair: `[planes, tokens]` or `[planes, responses, tokens]`.
#[pyfunction]
pub fn forward<'py>(py: Python<'py>, lent: Lent<'py>, route: Route<'py>) -> PyResult<Bound<'py, PyAny>> {
    let plan = route.plan(lent.student.get(), lent.others().into_iter().flatten()).or_raise()?;
    let (inputs, options, wait) = (lent.place(plan.stream.as_ref())?, plan.options, plan.wait);
    let Some(stream) = &plan.stream else {
        let models = inputs.models().or_raise()?;
        let shape = inputs.shape(models.planes());
        check_room(shape.iter().product(), size_of::<f32>())?;
        let results = py.detach(|| planes::forward(&models, &options)).or_raise()?;
        for (side, logits, logprobs) in models.sides() {
            planes::check(logits, &results[logprobs], options.on_invalid).map_err(|error| inputs.fault(error, side))?;
        }
        return Ok(results.into_pyarray(py).reshape(shape)?.into_any());
    };
    let models = inputs.models().or_raise()?;
    let shape = inputs.shape(models.planes());
    let run = |results: DeviceMemory, wait: bool| {
        stream.enqueue_forward(&models, results).or_raise()?;
        if wait { inputs.check(stream, results, options.on_invalid) } else { Ok(()) }
    };
    if plan.has_outputs() {
        let (array, memory) = plan.output(&shape, DType::F32)?;
        return py.detach(|| run(memory, wait)).map(|()| array);
    }
    let results: Vec<f32> = py.detach(|| {
        let buffer = stream.alloc(shape.iter().product::<usize>() * 4).or_raise()?;
        run(buffer.memory(), true)?;
        stream.download(buffer.memory()).or_raise()
    })?;
    Ok(results.into_pyarray(py).reshape(shape)?.into_any())
}

/// Fills `gradient`, which must be new and contiguous. `results` and `weights` are contiguous f32 planes.
#[pyfunction]
pub fn backward<'py>(
    py: Python<'py>,
    lent: Lent<'py>,
    results: &Array,
    weights: &Array,
    gradient: &Array,
    route: Route<'py>,
) -> PyResult<()> {
    let others = lent.others().into_iter().flatten().chain([results, weights, gradient]);
    let plan = route.plan(lent.student.get(), others).or_raise()?;
    let (stream, options) = (plan.stream.as_ref(), plan.options);
    let inputs = lent.place(stream)?;
    let run = || {
        let (results, weights, mut gradient) =
            (results.place(stream)?, weights.place(stream)?, gradient.place(stream)?);
        if let Some(stream) = stream {
            let [results, weights, gradient] = [&results, &weights, &gradient].map(DeviceMemory::of);
            return stream.enqueue_backward(&inputs.models()?, results, weights, gradient);
        }
        let [results, weights] = [&results, &weights].map(|planes| bytemuck::pod_collect_to_vec(<&[u8]>::of(planes)));
        // SAFETY: the caller has just allocated the gradient, and nothing else refers to it.
        planes::backward(&inputs.models()?, &results, &weights, &options, unsafe { gradient.host_bytes_mut() })
    };
    py.detach(run).or_raise()
}

/// The mean of each response's active values. All arrays are on the host.
#[pyfunction]
pub fn response_means(
    values: &Array,
    mask: &Array,
    offsets: Option<&Array>,
    spans: Option<&Array>,
) -> PyResult<Vec<f64>> {
    let means = || {
        let (values, mask) = (values.place(None)?, mask.place(None)?);
        let [offsets, spans] = [offsets, spans].map(|array| array.map(|array| array.place(None)).transpose());
        let (values, offsets, spans) = (values.view()?, offsets?, spans?);
        let batch = match &offsets {
            Some(offsets) => Batch::packed(values, values, offsets.view()?)?,
            None => Batch::padded(values, values)?,
        };
        let batch = spans.as_ref().map_or(Ok(batch), |spans| batch.with_spans(spans.view()?))?;
        frontier_opd::response_means(&batch.with_mask(mask.view()?)?)
    };
    means().or_raise()
}
