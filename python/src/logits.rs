//! Log-probs from logits.

use frontier_opd::{DType, Error, Logits, Result, Side};
use numpy::{IntoPyArray, PyArrayMethods};
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::{OrRaise, check_room, exception};
use crate::placed::{Addressable, Placed};
use crate::route::{Plan, Route};

struct Inputs<'a> {
    logits: Placed<'a>,
    ids: Placed<'a>,
    mask: Option<Placed<'a>>,
    temperature: f64,
}

impl Inputs<'_> {
    fn view<'a, M: Addressable<'a>>(&'a self) -> Result<Logits<M>> {
        logits_view(&self.logits, self.temperature, Some(&self.ids), self.mask.as_ref())
    }
}

/// A model's logits, with the ids and the mask if there are any.
pub fn logits_view<'a, M: Addressable<'a>>(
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

/// A model's logits, its temperature, and the side that names it in messages.
type Model<'py> = (Bound<'py, Array>, f64, Option<String>);

/// Each model's log-probs of the ids, in the ids' shape.
#[pyfunction]
pub fn token_logprobs<'py>(
    py: Python<'py>,
    models: Vec<Model<'py>>,
    ids: &Array,
    mask: Option<&Array>,
    route: Route<'py>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let mut arrays = models.iter().map(|model| model.0.get()).chain([ids]).chain(mask);
    let plan = route.plan(arrays.next().unwrap_or(ids), arrays).or_raise()?;
    models.iter().map(|model| of_model(py, model, ids, mask, &plan)).collect()
}

fn of_model<'py>(
    py: Python<'py>,
    (logits, temperature, side): &Model,
    ids: &Array,
    mask: Option<&Array>,
    plan: &Plan<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let side = side.as_ref().map(|name| if name == "student" { Side::Student } else { Side::Teacher });
    let (logits, temperature, raise) = (logits.get(), *temperature, |error| exception(error, side));
    let (stream, options, wait) = (plan.stream.as_ref(), plan.options, plan.wait);
    let place = || {
        let mask = mask.map(|mask| mask.place(stream)).transpose()?;
        Ok(Inputs { logits: logits.place(stream)?, ids: ids.place(stream)?, mask, temperature })
    };
    let inputs = py.detach(place).map_err(raise)?;
    if !plan.has_outputs() {
        check_room(ids.shape.iter().product(), size_of::<f32>())?;
    }
    let logprobs: Vec<f32> = match stream {
        None => py.detach(|| frontier_opd::token_logprobs(&inputs.view()?, &options)),
        Some(stream) if plan.has_outputs() => {
            let view = inputs.view().map_err(raise)?;
            let (array, memory) = plan.output(&ids.shape, DType::F32)?;
            let run = || {
                stream.enqueue_logprobs(&view, memory)?;
                if wait { stream.check_logprobs(&view, memory, options.on_invalid) } else { Ok(()) }
            };
            return py.detach(run).map(|()| array).map_err(raise);
        }
        Some(stream) => {
            py.detach(|| stream.download(stream.token_logprobs(&inputs.view()?, options.on_invalid)?.memory()))
        }
    }
    .map_err(raise)?;
    Ok(logprobs.into_pyarray(py).reshape(&ids.shape[..])?.into_any())
}
