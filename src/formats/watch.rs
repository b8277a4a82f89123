//! How the caller follows a read, and stops it.

use std::io::{self, Read, Write};
use std::sync::Arc;

/// Told each time that more bytes of the files have been read, and how many. Any thread may call it.
pub type Progress = Arc<dyn Fn(u64) + Send + Sync>;
/// Asked between blocks of a read, by any thread, whether to stop. Once it has said true, it must go on saying so.
pub type Cancel = Arc<dyn Fn() -> bool + Send + Sync>;
/// Given the text of each warning. Any thread may call it.
pub type Warn = Arc<dyn Fn(&str) + Send + Sync>;

/// The caller's hold on a read.
#[derive(Clone, Default)]
pub(crate) struct Watch {
    pub progress: Option<Progress>,
    pub cancel: Option<Cancel>,
    pub warn: Option<Warn>,
}

impl Watch {
    /// Tells the user of data that can be used but looks wrong.
    pub fn warn(&self, warning: impl std::fmt::Display) {
        match &self.warn {
            Some(warn) => warn(&warning.to_string()),
            None => drop(writeln!(io::stderr(), "warning: {warning}")),
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancel.as_ref().is_some_and(|cancel| cancel())
    }
}

/// A stream that reports its progress, and that ends in an error once the read is cancelled.
pub(super) struct Watched<R>(pub R, pub Watch);

impl<R: Read> Read for Watched<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(stream, watch) = self;
        if watch.is_cancelled() {
            return Err(io::Error::other("cancelled"));
        }
        let read = stream.read(buffer)?;
        watch.progress.iter().for_each(|progress| progress(read as u64));
        Ok(read)
    }
}
