//! Parquet files, decoded a few pages at a time.
//!
//! A column of a row group can only be decoded from its start, and writers often put a whole file in one row group.
//! So each column has a decoder of its own, and a block visits them in turn: while one thread takes the teacher's
//! log-probs for its block, another takes the student's for the next.

mod needed;
mod pages;
pub(super) mod write;

use std::io::BufReader;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use arrow_array::{RecordBatch, StructArray};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReader};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::basic::Compression;
use parquet::file::reader::{ChunkReader, Length};

use self::needed::needed_columns;
use self::pages::CheckedRowGroup;
use super::block::{Block, Blocks};
use super::panics::catching;
use super::storage::{Storage, StorageReader, damaged};
use super::table::{rows_in_block, unread, visit_rows};
use crate::records::Rules;
use crate::{Place, Result};

impl Length for Storage {
    fn len(&self) -> u64 {
        Storage::len(self)
    }
}

impl ChunkReader for Storage {
    type T = BufReader<StorageReader>;

    /// This reads page headers, which are short.
    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(BufReader::with_capacity(512, self.part(start, Storage::len(self).saturating_sub(start))?.reader()))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        Ok(self.read(start, length)?)
    }
}

struct File {
    name: Arc<str>,
    storage: Storage,
    metadata: ArrowReaderMetadata,
    /// The indices of the top-level columns to decode.
    needed: Vec<usize>,
}

pub(super) fn blocks<'a>(
    name: Arc<str>,
    storage: Storage,
    rules: &'a Rules,
    block_tokens: usize,
) -> Result<Blocks<'a>> {
    let metadata =
        catching(|| ArrowReaderMetadata::load(&storage, Default::default())).map_err(|error| damaged(&name, error))?;
    let (needed, groups) = (needed_columns(&metadata, rules), metadata.metadata().num_row_groups());
    if uses_unread_compression(&metadata, &needed) {
        let fault = Place::whole(&name).fault("Parquet's Brotli and LZO compression are not read");
        return Err(fault.advise("Write the file with snappy, zstd, gzip or lz4", []).into());
    }
    let file = Arc::new(File { name, storage, metadata, needed });
    let mut next_row = 0usize;
    Ok(Box::new((0..groups).flat_map(move |group| -> Blocks<'a> {
        let group = match catching(|| RowGroup::open(&file, group, block_tokens)) {
            Ok(group) => Arc::new(group),
            Err(error) => return Box::new(std::iter::once(Err(damaged(&file.name, error)))),
        };
        let first_row = next_row;
        next_row = next_row.saturating_add(group.rows);
        Box::new((0..group.rows.div_ceil(group.block_rows)).map(move |number| {
            let group = group.clone();
            let block: Block = Box::new(move |visit| {
                let start = number * group.block_rows;
                let count = group.block_rows.min(group.rows - start);
                let table = group.decode(number, count).map_err(|error| damaged(&group.file.name, error))?;
                visit_rows(&group.file.name, first_row + start, &table, 0..count, rules, visit);
                Ok(())
            });
            Ok(block)
        }))
    })))
}

fn uses_unread_compression(metadata: &ArrowReaderMetadata, needed: &[usize]) -> bool {
    let mut chunks = metadata.metadata().row_groups().iter().flat_map(|group| group.columns().iter().enumerate());
    chunks.any(|(leaf, chunk)| {
        matches!(chunk.compression(), Compression::BROTLI(_) | Compression::LZO)
            && needed.contains(&metadata.parquet_schema().get_column_root_idx(leaf))
    })
}

struct RowGroup {
    file: Arc<File>,
    rows: usize,
    block_rows: usize,
    /// One for each column that is needed.
    decoders: Vec<Decoder>,
}

/// Hands out one column's batches, each to the block of its number.
struct Decoder {
    /// The number of the next batch, and its source.
    next: Mutex<(usize, ParquetRecordBatchReader)>,
    moved: Condvar,
}

impl Decoder {
    fn take(&self, number: usize) -> Result<Option<RecordBatch>, String> {
        let next = self.next.lock().unwrap_or_else(PoisonError::into_inner);
        let mut next = self.moved.wait_while(next, |next| next.0 < number).unwrap_or_else(PoisonError::into_inner);
        let batch = catching(|| next.1.next().transpose());
        next.0 += 1;
        self.moved.notify_all();
        batch
    }
}

impl RowGroup {
    fn open(file: &Arc<File>, index: usize, block_tokens: usize) -> parquet::errors::Result<Self> {
        let (group, schema) = (file.metadata.metadata().row_group(index), file.metadata.parquet_schema());
        let rows = usize::try_from(group.num_rows())?;
        let is_needed = |&leaf: &usize| file.needed.contains(&schema.get_column_root_idx(leaf));
        let values = (0..schema.num_columns()).filter(is_needed).map(|leaf| group.column(leaf).num_values()).max();
        let block_rows = rows_in_block(block_tokens, usize::try_from(values.unwrap_or(0))?, rows);
        let pages = CheckedRowGroup { storage: &file.storage, metadata: file.metadata.metadata(), group };
        let decoder = |&root: &usize| {
            let (only_this, types) = (ProjectionMask::roots(schema, [root]), file.metadata.schema().fields());
            let levels = parquet_to_arrow_field_levels(schema, only_this, Some(types))?;
            let reader =
                ParquetRecordBatchReader::try_new_with_row_groups(&levels, &pages, block_rows.min(rows), None)?;
            Ok(Decoder { next: Mutex::new((0, reader)), moved: Condvar::new() })
        };
        let decoders = file.needed.iter().map(decoder).collect::<parquet::errors::Result<_>>()?;
        Ok(Self { file: file.clone(), rows, block_rows, decoders })
    }

    /// The block of this `number`, which has `count` rows. Every earlier block must have been started.
    fn decode(&self, number: usize, count: usize) -> Result<StructArray, String> {
        // Each decoder is visited even after an error, or the next block would wait for it for ever.
        let batches: Vec<_> = self.decoders.iter().map(|decoder| decoder.take(number)).collect();
        let (mut decoded, mut fields, mut arrays) = (batches.into_iter(), Vec::new(), Vec::new());
        for (root, field) in self.file.metadata.schema().fields().iter().enumerate() {
            let (field, array) = if self.file.needed.binary_search(&root).is_ok() {
                let batch = decoded.next().transpose()?.flatten().filter(|batch| batch.num_columns() == 1);
                let batch = batch.filter(|batch| batch.num_rows() == count);
                let batch = batch.ok_or("a column has fewer rows than its row group")?;
                (batch.schema_ref().field(0).clone(), batch.column(0).clone())
            } else {
                unread(field.name(), count, "the column was not read")
            };
            fields.push(field);
            arrays.push(array);
        }
        StructArray::try_new_with_length(fields.into(), arrays, None, count).map_err(|error| error.to_string())
    }
}
