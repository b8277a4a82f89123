//! Arrow record batches, from an IPC file or stream or from the caller.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;

use arrow_array::{Array, RecordBatch, StructArray};
use arrow_ipc::reader::{FileReader, StreamReader, read_footer_length};
use arrow_schema::ArrowError;

use super::block::{Block, Blocks};
use super::panics::catching;
use super::storage::{Storage, Stream, damaged};
use super::table::{rows_in_block, visit_rows};
use super::watch::Watch;
use crate::base::text::{counted, excerpt_of};
use crate::records::Rules;
use crate::{Place, Result};

pub(crate) type Batches = Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>> + Send>;

pub(super) fn file(name: &str, storage: &Storage) -> Result<Batches> {
    let open = || check_footer(storage).and_then(|()| FileReader::try_new(storage.reader(), None));
    Ok(Box::new(catching(open).map_err(|error| damaged(name, error))?))
}

/// Apache's reader takes as much memory as the footer claims for a batch, before it finds the file too short for that.
fn check_footer(storage: &Storage) -> Result<(), ArrowError> {
    /// The footer's length and the format's name, which end the file.
    const TRAILER_BYTES: usize = 10;
    let trailer_start = storage.len().saturating_sub(TRAILER_BYTES as u64);
    let mut trailer = [0; TRAILER_BYTES];
    trailer.copy_from_slice(&storage.read(trailer_start, TRAILER_BYTES)?);
    let footer_bytes = read_footer_length(trailer)?;
    let footer = storage.read(trailer_start.saturating_sub(footer_bytes as u64), footer_bytes)?;
    let footer = arrow_ipc::root_as_footer(&footer).map_err(|_| ArrowError::IpcError("bad footer".into()))?;

    let batches = footer.dictionaries().into_iter().chain(footer.recordBatches()).flatten();
    let sizes = batches.flat_map(|batch| [batch.metaDataLength().into(), batch.bodyLength()]);
    let claimed_bytes = sizes.fold(0u64, |sum, bytes: i64| sum.saturating_add(bytes as u64));
    if claimed_bytes > storage.len() {
        return Err(ArrowError::IpcError("its batches claim more bytes than it has".into()));
    }
    Ok(())
}

pub(super) fn stream(name: &str, stream: Stream, watch: &Watch) -> Result<Batches> {
    let bytes = Counted { stream: BufReader::new(stream), bytes_read: 0, has_ended: false };
    let reader = catching(|| StreamReader::try_new(bytes, None)).map_err(|error| damaged(name, error))?;
    Ok(Box::new(WholeStream { reader, place: Place::whole(name), watch: watch.clone() }))
}

/// A stream that remembers how far it was read, and whether it ran out.
struct Counted {
    stream: BufReader<Stream>,
    bytes_read: u64,
    has_ended: bool,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A gzip file that is cut short fails with this kind of error, which Apache's reader takes for a clean end.
        let unmistakable = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other(error),
            _ => error,
        };
        let read = self.stream.read(buffer).map_err(unmistakable)?;
        self.bytes_read += read as u64;
        self.has_ended |= read == 0 && !buffer.is_empty();
        Ok(read)
    }
}

/// The batches of an IPC stream. Apache's reader stops in silence wherever the bytes run out within a message's first
/// four, and at the first end marker whatever follows it. Either could lose rows, so this looks at how it stopped.
struct WholeStream {
    reader: StreamReader<Counted>,
    place: Place,
    watch: Watch,
}

impl WholeStream {
    /// Called when the reader has no more batches. Says whether another stream follows, as `cat` leaves them.
    fn start_next_stream(&mut self) -> Result<bool, ArrowError> {
        /// The format pads every message to a multiple of this.
        const MESSAGE_ALIGNMENT: u64 = 8;
        let bytes = self.reader.get_mut();
        if bytes.has_ended {
            if !bytes.bytes_read.is_multiple_of(MESSAGE_ALIGNMENT) {
                return Err(ArrowError::IpcError("the stream ends inside a message".into()));
            }
            // The format allows this, and so it is no error. But it is also what a writer that was killed leaves.
            let fault = self.place.fault("the Arrow stream has no end marker, so its last rows may be missing");
            self.watch.warn(fault.advise("Close the writer, which adds the marker", []));
            return Ok(false);
        }
        if bytes.stream.fill_buf()?.is_empty() {
            return Ok(false);
        }
        let rest = std::mem::replace(&mut bytes.stream, BufReader::new(Box::new(io::empty())));
        let next = StreamReader::try_new(Counted { stream: rest, bytes_read: 0, has_ended: false }, None);
        self.reader = next.map_err(|_| ArrowError::IpcError("what follows the end marker is no stream".into()))?;
        Ok(true)
    }

    fn next_batch(&mut self) -> Result<Option<RecordBatch>, ArrowError> {
        loop {
            let batch = self.reader.next().transpose()?;
            if batch.is_some() || !self.start_next_stream()? {
                return Ok(batch);
            }
        }
    }
}

impl Iterator for WholeStream {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_batch().transpose()
    }
}

pub(super) fn blocks<'a>(name: Arc<str>, batches: Batches, rules: &'a Rules, block_tokens: usize) -> Blocks<'a> {
    // It is dropped at its end or its first error, after which a reader must not be asked again.
    let mut batches = Some(batches);
    let tables = std::iter::from_fn(move || {
        let mut reader = batches.take()?;
        let table = catching(|| reader.next().map(|batch| measured(batch?, block_tokens)).transpose()).transpose()?;
        batches = table.is_ok().then_some(reader);
        Some(table)
    });
    let mut rows_before = 0;
    Box::new(tables.flat_map(move |table| -> Blocks<'a> {
        let (table, block_rows) = match table {
            Ok(table) => table,
            Err(error) => {
                let cause = format!("the Arrow data is cut short or cannot be read ({})", excerpt_of(&error, 400));
                return Box::new(std::iter::once(Err(Place::whole(&name).error(cause))));
            }
        };
        let (name, first_row) = (name.clone(), rows_before);
        rows_before += table.len();
        Box::new((0..table.len()).step_by(block_rows).map(move |start| {
            let (name, table, rows) = (name.clone(), table.clone(), start..table.len().min(start + block_rows));
            let block: Block = Box::new(move |visit| {
                visit_rows(&name, first_row + start, &table, rows, rules, visit);
                Ok(())
            });
            Ok(block)
        }))
    }))
}

/// The batch as a table, and how many of its rows make a block.
fn measured(batch: RecordBatch, block_tokens: usize) -> Result<(Arc<StructArray>, usize), ArrowError> {
    /// Columns of nulls or of runs take no room, so nothing else bounds the rows of a batch that has only those.
    const MOST_ROWS_WITHOUT_DATA: usize = 1 << 16;
    let column_bytes = batch.columns().iter().map(|column| column.to_data().get_slice_memory_size().unwrap_or(0));
    let (largest_bytes, rows) = (column_bytes.max().unwrap_or(0), batch.num_rows());
    if rows > MOST_ROWS_WITHOUT_DATA.max(8 * largest_bytes) {
        return Err(ArrowError::IpcError(format!(
            "a batch claims {} but holds no data for them",
            counted(rows, "row")
        )));
    }
    // The largest column is taken to be log-probs.
    let tokens = largest_bytes / size_of::<f32>();
    Ok((Arc::new(batch.into()), rows_in_block(block_tokens, tokens, rows)))
}
