//! The pages of one row group, checked on their way to Apache's decoders.
//!
//! A decoder makes room for as many values as a dictionary page claims. One damaged byte can make that 16 GB, and
//! running out of memory ends the process.

use std::sync::Arc;

use parquet::arrow::arrow_reader::RowGroups;
use parquet::column::page::{Page, PageIterator, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;

use crate::formats::storage::Storage;

pub(super) struct CheckedRowGroup<'a> {
    pub storage: &'a Storage,
    pub metadata: &'a ParquetMetaData,
    pub group: &'a RowGroupMetaData,
}

impl RowGroups for CheckedRowGroup<'_> {
    fn num_rows(&self) -> usize {
        self.group.num_rows() as usize
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>> {
        let storage = Arc::new(self.storage.clone());
        let pages = SerializedPageReader::new(storage, self.group.column(leaf), self.num_rows(), None)?;
        Ok(Box::new(OneChunk(Some(Box::new(CheckedPages(pages))))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::once(self.group))
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.metadata
    }
}

/// A column has one chunk of pages in each row group.
struct OneChunk(Option<Box<dyn PageReader>>);

impl PageIterator for OneChunk {}

impl Iterator for OneChunk {
    type Item = Result<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

struct CheckedPages(SerializedPageReader<Storage>);

impl PageReader for CheckedPages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.0.get_next_page()? {
            // A dictionary's values are stored plainly, so each takes a bit at least.
            Some(Page::DictionaryPage { buf, num_values, .. }) if num_values as usize > 8 * buf.len() => {
                Err(ParquetError::General("a dictionary claims more values than it holds".into()))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.0.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.0.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.0.at_record_boundary()
    }
}

impl Iterator for CheckedPages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
