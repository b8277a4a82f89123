//! What can be read: a file, or data in memory.

use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use arrow_array::RecordBatchReader;
use bytes::Bytes;

use super::arrays::{Array, Arrays};
use super::arrow::Batches;
use super::json::Splitter;
use super::source::{Content, Source};
use super::storage::display_name;
use super::watch::Watch;
use crate::base::text::printable;
use crate::{Error, Result};

/// A file, or records in memory. The `name` of data in memory stands for it in messages, where rows count from 0.
///
/// ```
/// use frontier_opd::DType;
/// use frontier_opd::io::{Array, Input, read_rollouts};
///
/// let side = |name, values: [f32; 2]| Array::new(name, DType::F32, vec![1, 2], bytemuck::cast::<_, [u8; 8]>(values));
/// let arrays = vec![side("student_logp", [-1.0, 0.0])?, side("teacher_logp", [-3.0, 0.0])?];
/// let batch = Input::arrays("batch", arrays, Some(br#"{"task": "boil", "lengths": 1}"#.to_vec()));
/// assert_eq!(read_rollouts(&[batch], &Default::default())?[0].disagreement, 2.0);
/// # Ok::<(), frontier_opd::Error>(())
/// ```
#[derive(Clone)]
pub struct Input {
    name: Arc<str>,
    data: Data,
}

#[derive(Clone)]
enum Data {
    File(PathBuf),
    Json(Bytes),
    Arrays { arrays: Vec<Array>, other_fields: Option<Bytes> },
    Arrow(Arc<Mutex<Option<Batches>>>),
}

impl Input {
    /// A file of any format. `-` is standard input.
    pub fn file(path: impl AsRef<Path>) -> Self {
        Self { name: display_name(path.as_ref()), data: Data::File(path.as_ref().into()) }
    }

    /// JSON Lines, a record on each line.
    pub fn json(name: &str, lines: Vec<u8>) -> Self {
        Self { name: printable(name).into(), data: Data::Json(lines.into()) }
    }

    /// Arrays as an npz file holds them. `other_fields` is JSON Lines with a record for each response.
    pub fn arrays(name: &str, arrays: Vec<Array>, other_fields: Option<Vec<u8>>) -> Self {
        Self { name: printable(name).into(), data: Data::Arrays { arrays, other_fields: other_fields.map(Into::into) } }
    }

    /// Arrow record batches, a record in each row. They can be read only once, and any thread may pull them.
    pub fn arrow(name: &str, batches: impl RecordBatchReader + Send + 'static) -> Self {
        Self { name: printable(name).into(), data: Data::Arrow(Arc::new(Mutex::new(Some(Box::new(batches))))) }
    }

    /// The path, if this is a file.
    pub fn path(&self) -> Option<&PathBuf> {
        if let Data::File(path) = &self.data { Some(path) } else { None }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn open(&self, watch: &Watch) -> Result<Source> {
        let source = |content, bytes| Source { name: self.name.clone(), content, bytes, stamp: None };
        let text =
            |lines: &Bytes| Box::new(Splitter::new(self.name.clone(), Box::new(Cursor::new(lines.clone())), true));
        Ok(match &self.data {
            Data::File(path) => Source::open(path, watch)?,
            Data::Json(lines) => source(Content::Json(text(lines)), Some(lines.len() as u64)),
            Data::Arrays { arrays, other_fields } => {
                let other_fields = other_fields.as_ref().map(text);
                let bytes = arrays.iter().map(Array::bytes).sum();
                source(Content::Arrays(Arrays::InMemory(arrays.clone(), other_fields)), Some(bytes))
            }
            Data::Arrow(batches) => {
                let batches = batches.lock().unwrap_or_else(PoisonError::into_inner).take();
                let spent = || Error::Argument(format!("{}: an Arrow stream can be read only once", self.name));
                source(Content::Arrow(batches.ok_or_else(spent)?), None)
            }
        })
    }
}

/// An [`Input`], or the path of a file.
pub trait AsInput {
    /// The input that this stands for.
    fn to_input(&self) -> Input;
}

impl AsInput for Input {
    fn to_input(&self) -> Input {
        self.clone()
    }
}

impl<P: AsRef<Path>> AsInput for P {
    fn to_input(&self) -> Input {
        Input::file(self)
    }
}
