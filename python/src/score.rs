//! Response scores and per-token gaps.

use frontier_opd::cuda::{Outputs, Stream};
use frontier_opd::{Batch, DType, Error, Result, Scores, View, score_into};
use numpy::{IntoPyArray, PyArray1, PyArrayMethods};
use pyo3::prelude::*;

use crate::array::{Array, dtype_name};
use crate::error::{OrRaise, check_room};
use crate::placed::{Addressable, Placed};
use crate::route::{Plan, Route};

/// Disagreement, agreement, tokens and status, then the gaps if they were asked for.
type Results<'py> = Vec<Bound<'py, PyAny>>;

/// The size of one response's scores, count and status.
const SCORE_BYTES: usize = 21;

struct Inputs<'a> {
    student: Placed<'a>,
    teacher: Placed<'a>,
    /// Mask, lengths, offsets and spans.
    optional: [Option<Placed<'a>>; 4],
}

impl Inputs<'_> {
    fn batch<'a, M: Addressable<'a>>(&'a self) -> Result<Batch<M>> {
        let (student, teacher) = (self.student.view()?, self.teacher.view()?);
        let [mask, lengths, offsets, spans] = self.optional.each_ref().map(|array| array.as_ref().map(Placed::view));
        // An empty list of spans has no second axis to show that they are triples.
        let spans = match &self.optional[3] {
            Some(none) if none.source.shape == [0] => Some(View::strided(M::of(none), none.dtype(), 0, 3, 3)),
            _ => spans,
        };
        let mut batch = match offsets {
            Some(offsets) => Batch::packed(student, teacher, offsets?)?,
            None => Batch::padded(student, teacher)?,
        };
        for (view, with) in
            [mask, lengths, spans].into_iter().zip([Batch::with_mask, Batch::with_lengths, Batch::with_spans])
        {
            if let Some(view) = view {
                batch = with(batch, view?)?;
            }
        }
        Ok(batch)
    }
}

/// Scores a batch. `optional` is the mask, lengths, offsets and spans.
#[pyfunction]
pub fn score<'py>(
    py: Python<'py>,
    student: &Array,
    teacher: &Array,
    optional: [Option<Bound<'py, Array>>; 4],
    gaps: bool,
    route: Route<'py>,
) -> PyResult<Results<'py>> {
    let optional = optional.each_ref().map(|array| array.as_ref().map(Bound::get));
    let plan = route.plan(student, optional.into_iter().flatten().chain([teacher])).or_raise()?;
    let stream = plan.stream.as_ref();
    let place = || {
        let [mask, lengths, offsets, spans] = optional.map(|array| array.map(|array| array.place(stream)).transpose());
        let optional = [mask?, lengths?, offsets?, spans?];
        Ok(Inputs { student: student.place(stream)?, teacher: teacher.place(stream)?, optional })
    };
    let inputs = py.detach(place).or_raise()?;
    match stream {
        None => on_host(py, &inputs, gaps, &plan),
        Some(stream) if plan.has_outputs() => on_gpu(py, &inputs, gaps, &plan, stream),
        Some(stream) => from_gpu(py, &inputs, gaps, &plan, stream),
    }
}

fn on_host<'py>(py: Python<'py>, inputs: &Inputs, gaps: bool, plan: &Plan) -> PyResult<Results<'py>> {
    let (batch, options) = (inputs.batch().or_raise()?, plan.options);
    check_room(batch.responses(), SCORE_BYTES)?;
    let run = |gaps: Option<&mut [u8]>| {
        let scores = py.detach(|| {
            let mut scores = Scores::new(batch.responses());
            score_into(&batch, &options, &mut scores, gaps).map(|()| scores)
        });
        Ok::<_, PyErr>(to_numpy(py, scores.or_raise()?))
    };
    if !gaps {
        return run(None);
    }
    // numpy asks for huge pages, and raises where an allocation in Rust would abort.
    let size = batch.shape().0 * batch.shape().1 * batch.gap_dtype().size();
    let bytes = py.import("numpy")?.call_method1("zeros", (size, "uint8"))?.cast_into::<PyArray1<u8>>()?;
    let mut results = run(Some(bytes.readwrite().as_slice_mut()?))?;
    results.push(shaped(bytes, batch.gap_dtype(), &inputs.student.source.shape)?);
    Ok(results)
}

fn on_gpu<'py>(py: Python, inputs: &Inputs, gaps: bool, plan: &Plan<'py>, stream: &Stream) -> PyResult<Results<'py>> {
    let batch = inputs.batch().or_raise()?;
    let mut results = Vec::with_capacity(5);
    let mut output = |shape: &[usize], dtype| {
        let (array, memory) = plan.output(shape, dtype)?;
        results.push(array);
        Ok::<_, PyErr>(memory)
    };
    let responses = [batch.responses()];
    let outputs = Outputs {
        disagreement: output(&responses, DType::F64)?,
        agreement: output(&responses, DType::F64)?,
        tokens: output(&responses, DType::I32)?,
        status: output(&responses, DType::U8)?,
        gaps: gaps.then(|| output(&inputs.student.source.shape, batch.gap_dtype())).transpose()?,
    };
    let (wait, on_invalid) = (plan.wait, plan.options.on_invalid);
    py.detach(|| {
        stream.enqueue_scores(&batch, &outputs, None)?;
        if wait { stream.check_scores(&batch, &outputs, on_invalid) } else { Ok(()) }
    })
    .or_raise()?;
    Ok(results)
}

/// For a library that cannot be asked for memory: scores on the GPU, and brings the results to the host.
fn from_gpu<'py>(py: Python<'py>, inputs: &Inputs, gaps: bool, plan: &Plan, stream: &Stream) -> PyResult<Results<'py>> {
    let (batch, on_invalid) = (inputs.batch().or_raise()?, plan.options.on_invalid);
    check_room(batch.responses(), SCORE_BYTES)?;
    if !gaps {
        return Ok(to_numpy(py, py.detach(|| stream.response_scores(&batch, on_invalid)).or_raise()?));
    }
    check_room(batch.shape().0 * batch.shape().1, batch.gap_dtype().size())?;
    let fetch = || {
        let (gaps, scores) = stream.token_gaps(&batch, on_invalid)?;
        Ok::<_, Error>((stream.download::<u8>(gaps.memory())?, scores))
    };
    let (bytes, scores) = py.detach(fetch).or_raise()?;
    let mut results = to_numpy(py, scores);
    results.push(shaped(bytes.into_pyarray(py), batch.gap_dtype(), &inputs.student.source.shape)?);
    Ok(results)
}

fn shaped<'py>(bytes: Bound<'py, PyArray1<u8>>, dtype: DType, shape: &[usize]) -> PyResult<Bound<'py, PyAny>> {
    bytes.call_method1("view", (dtype_name(dtype),))?.call_method1("reshape", (shape,))
}

/// Counts become int32, since torch can do almost nothing with uint32.
pub fn to_numpy(py: Python<'_>, scores: Scores) -> Results<'_> {
    vec![
        scores.disagreement.into_pyarray(py).into_any(),
        scores.agreement.into_pyarray(py).into_any(),
        bytemuck::cast_vec::<_, i32>(scores.tokens).into_pyarray(py).into_any(),
        scores.status.into_iter().map(|status| status as u8).collect::<Vec<_>>().into_pyarray(py).into_any(),
    ]
}
