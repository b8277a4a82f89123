//! Response scores and per-token gaps.

use frontier_opd::cuda::{DeviceMemory, Outputs, Stream};
use frontier_opd::{Batch, DType, Options, Result, Scores, View, score_into};
use numpy::{IntoPyArray, PyArray1, PyArrayMethods};
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::OrRaise;
use crate::placed::{Addressable, Placed};
use crate::route::{Output, Results, Route, shaped};

struct Inputs<'a> {
    student: Placed<'a>,
    teacher: Placed<'a>,
    /// Mask, lengths, offsets and spans.
    optional: [Option<Placed<'a>>; 4],
}

impl Inputs<'_> {
    /// The number of responses, and the type of the gaps.
    fn describe<'a, M: Addressable<'a>>(&'a self) -> Result<(usize, DType)> {
        self.batch::<M>().map(|batch| (batch.responses(), batch.gap_dtype()))
    }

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
///
/// Returns disagreement, agreement, tokens and status, then the gaps if they were asked for.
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
    let described = if stream.is_some() { inputs.describe::<DeviceMemory>() } else { inputs.describe::<&[u8]>() };
    let (responses, gap_dtype) = described.or_raise()?;
    let (one_each, gap_output) = (&[responses][..], (&student.shape[..], gap_dtype));
    let [disagreement, agreement, tokens, status] =
        [DType::F64, DType::F64, DType::I32, DType::U8].map(|dtype| (one_each, dtype));
    let outputs = [disagreement, agreement, tokens, status, gap_output];
    let options = plan.options;
    plan.run(
        py,
        if gaps { &outputs } else { &outputs[..4] },
        || on_host(py, &inputs, gaps.then_some(gap_output), &options),
        |stream, memories, wait| on_gpu(stream, &inputs, memories, wait, &options).or_raise(),
    )
}

fn on_host<'py>(py: Python<'py>, inputs: &Inputs, gaps: Option<Output>, options: &Options) -> PyResult<Results<'py>> {
    let batch = inputs.batch().or_raise()?;
    let run = |gaps: Option<&mut [u8]>| {
        let scores = py.detach(|| {
            let mut scores = Scores::new(batch.responses());
            score_into(&batch, options, &mut scores, gaps).map(|()| scores)
        });
        Ok::<_, PyErr>(to_numpy(py, scores.or_raise()?))
    };
    let Some(gaps) = gaps else { return run(None) };
    // numpy asks for huge pages.
    let size = batch.shape().0 * batch.shape().1 * batch.gap_dtype().size();
    let bytes = py.import("numpy")?.call_method1("zeros", (size, "uint8"))?.cast_into::<PyArray1<u8>>()?;
    let mut results = run(Some(bytes.readwrite().as_slice_mut()?))?;
    results.push(shaped(bytes.into_any(), gaps)?);
    Ok(results)
}

fn on_gpu(stream: &Stream, inputs: &Inputs, memories: &[DeviceMemory], wait: bool, options: &Options) -> Result<()> {
    let batch = inputs.batch()?;
    let [disagreement, agreement, tokens, status] = std::array::from_fn(|index| memories[index]);
    let outputs = Outputs { disagreement, agreement, tokens, status, gaps: memories.get(4).copied() };
    stream.enqueue_scores(&batch, &outputs, None)?;
    if wait { stream.check_scores(&batch, &outputs, options.on_invalid) } else { Ok(()) }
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
