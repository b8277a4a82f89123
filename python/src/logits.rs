//! The forward and backward passes over logits, as planes, and the means of responses.

use frontier_opd::cuda::{DeviceMemory, Stream};
use frontier_opd::planes::{self, Models, Plane};
use frontier_opd::{Batch, DType, Error, Logits, OnInvalid, Result, Side};
use numpy::{IntoPyArray, PyArrayMethods};
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::{OrRaise, exception};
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
    /// Without a teacher, the side that names the one model in errors, if any.
    alone_as: Option<String>,
}

/// Those arguments, where the work will run.
struct Inputs<'a> {
    student: Placed<'a>,
    teacher: Option<Placed<'a>>,
    ids: Option<Placed<'a>>,
    mask: Option<Placed<'a>>,
    temperatures: [f64; 2],
    alone_as: Option<Side>,
}

impl Lent<'_> {
    /// The teacher's logits, the ids and the mask.
    fn others(&self) -> [Option<&Array>; 3] {
        [&self.teacher, &self.ids, &self.mask].map(|array| array.as_ref().map(Bound::get))
    }

    fn place(&self, stream: Option<&Stream>) -> PyResult<Inputs<'_>> {
        let (student, others) = (self.student.get(), self.others());
        let temperatures = [self.student_temperature, self.teacher_temperature];
        let alone_as =
            self.alone_as.as_deref().map(|name| if name == "student" { Side::Student } else { Side::Teacher });
        let place = || {
            let [teacher, ids, mask] = others.map(|array| array.map(|array| array.place(stream)).transpose());
            Ok(Inputs {
                student: student.place(stream)?,
                teacher: teacher?,
                ids: ids?,
                mask: mask?,
                temperatures,
                alone_as,
            })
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

    /// The shape of the results.
    fn shape(&self, on_gpu: bool) -> Result<Vec<usize>> {
        let planes = if on_gpu { self.models::<DeviceMemory>()?.planes() } else { self.models::<&[u8]>()?.planes() };
        let logits = &self.student.source.shape;
        Ok([&[planes], &logits[..logits.len() - 1]].concat())
    }

    /// The exception for a side's fault.
    fn fault(&self, error: Error, side: Side) -> PyErr {
        exception(error, if self.teacher.is_some() { Some(side) } else { self.alone_as })
    }

    /// Waits for the results, and raises the first fault.
    fn check(&self, stream: &Stream, results: DeviceMemory, on_invalid: OnInvalid) -> PyResult<()> {
        self.models().or_raise()?.sides().try_for_each(|(side, logits, logprobs)| {
            let logprobs = results.slice(logprobs.start * 4..logprobs.end * 4);
            stream.check_logprobs(logits, logprobs, on_invalid).map_err(|error| self.fault(error, side))
        })
    }
}

/// A model's logits, with the ids and the mask if there are any.
fn logits_view<'a, M: Addressable<'a>>(
    logits: &'a Placed,
    temperature: f64,
    ids: Option<&'a Placed>,
    mask: Option<&'a Placed>,
) -> Result<Logits<M>> {
    let (Array { name, shape, dtype, .. }, strides) = (logits.source, &logits.strides);
    let (positions, vocab, strides) = match shape[..] {
        [tokens, vocab] => ((1, tokens), vocab, [0, strides[0]]),
        [responses, tokens, vocab] => ((responses, tokens), vocab, [strides[0], strides[1]]),
        _ => {
            let expected = "[tokens, vocab] or [responses, tokens, vocab]";
            return Err(Error::Shape(format!("{name} of shape {shape:?} must be {expected}")));
        }
    };
    let view = match ids {
        None => Logits::without_ids(M::of(logits), *dtype, vocab, strides, positions),
        Some(ids) if ids.source.shape == shape[..shape.len() - 1] => {
            Logits::strided(M::of(logits), *dtype, vocab, strides, ids.view()?)
        }
        Some(ids) => Err(Error::Shape(format!(
            "{name} of shape {shape:?} and ids of shape {:?} do not match: they must be \
             [tokens, vocab] and [tokens], or [responses, tokens, vocab] and [responses, tokens]",
            ids.source.shape
        ))),
    };
    let view = view?.with_temperature(temperature)?;
    mask.map_or(Ok(view), |mask| view.with_mask(mask.view()?))
}

/// The number of each of a side's planes, by name.
#[pyfunction]
pub fn plane_numbers() -> Vec<(&'static str, usize)> {
    let counts = [("LOGPROB_PLANES", planes::LOGPROB_PLANES), ("SIDE_PLANES", planes::SIDE_PLANES)];
    Plane::NAMED.into_iter().map(|(name, plane)| (name, plane as usize)).chain(counts).collect()
}

/// The planes of a student alone or of a pair: `[planes, tokens]` or `[planes, responses, tokens]`.
#[pyfunction]
pub fn forward<'py>(py: Python<'py>, lent: Lent<'py>, route: Route<'py>) -> PyResult<Bound<'py, PyAny>> {
    let plan = route.plan(lent.student.get(), lent.others().into_iter().flatten()).or_raise()?;
    let (inputs, options) = (lent.place(plan.stream.as_ref())?, plan.options);
    let shape = inputs.shape(plan.stream.is_some()).map_err(|error| exception(error, inputs.alone_as))?;
    let on_host = || {
        let models = inputs.models().or_raise()?;
        let results = py.detach(|| planes::forward(&models, &options)).or_raise()?;
        for (side, logits, logprobs) in models.sides() {
            planes::check(logits, &results[logprobs], options.on_invalid).map_err(|error| inputs.fault(error, side))?;
        }
        Ok(vec![results.into_pyarray(py).reshape(&shape[..])?.into_any()])
    };
    let on_gpu = |stream: &Stream, memories: &[DeviceMemory], wait: bool| {
        stream.enqueue_forward(&inputs.models().or_raise()?, memories[0]).or_raise()?;
        if wait { inputs.check(stream, memories[0], options.on_invalid) } else { Ok(()) }
    };
    Ok(plan.run(py, &[(&shape, DType::F32)], on_host, on_gpu)?.remove(0))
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
