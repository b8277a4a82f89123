//! The crate's one error type.

use crate::{DType, Side, Status};

/// `Result` with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong. Responses, tokens, rows and trials count from 0.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Arrays whose shapes do not fit each other or their memory.
    #[error("{0}")]
    Shape(String),

    /// An array of the wrong element type.
    #[error("{name} must hold {expected}, not {found}")]
    DType {
        /// The array.
        name: &'static str,
        /// The types it may have.
        expected: &'static str,
        /// The type it has.
        found: DType,
    },

    /// A length, offset or span that does not fit the values, or a response that is too long.
    #[error("response {response}: {cause}")]
    Layout {
        /// The first response affected.
        response: usize,
        /// What is wrong with it.
        cause: String,
    },

    /// A mask value other than 0 or 1.
    #[error("response {response}, token {token}: mask value {value} is neither 0 nor 1")]
    Mask {
        /// The response.
        response: usize,
        /// The position in the response, masked tokens included.
        token: usize,
        /// The value found.
        value: f64,
    },

    /// An active value that cannot be a log-prob.
    #[error("response {response}, token {token}: {side} log-prob {value} {}", status.explanation())]
    Invalid {
        /// The response.
        response: usize,
        /// The position in the response, masked tokens included.
        token: usize,
        /// Whose value it is.
        side: Side,
        /// The value found.
        value: f64,
        /// Why it is invalid.
        status: Status,
    },

    /// An active position whose logits or token id give no log-prob.
    #[error("response {response}, token {token}: {cause}")]
    Logits {
        /// The response.
        response: usize,
        /// The position in the response.
        token: usize,
        /// What is wrong there.
        cause: String,
    },

    /// Two rows with the same task, trajectory and turn.
    #[error("rows {first} and {second} are both {turn}")]
    RepeatedTurn {
        /// The earlier row.
        first: usize,
        /// The later row.
        second: usize,
        /// The task, trajectory and turn that they share.
        turn: String,
    },

    /// A row whose score cannot be one.
    #[error("row {row}: {cause}")]
    Score {
        /// The row.
        row: usize,
        /// What is wrong with it.
        cause: String,
    },

    /// A trial that contradicts itself, the options or the rollouts.
    #[error("trial {trial}: {cause}")]
    Trial {
        /// The trial.
        trial: usize,
        /// What is wrong with it.
        cause: String,
    },

    /// Bad records, in a file or in memory.
    #[cfg(feature = "files")]
    #[error("{0}")]
    Data(Box<crate::Fault>),

    /// A read that the caller stopped.
    #[error("the read was cancelled")]
    Cancelled,

    /// A file that the system cannot read or write.
    #[error("{path}: {source}")]
    Io {
        /// The file.
        path: String,
        /// The system's error.
        source: std::io::Error,
    },

    /// An option outside its range.
    #[error("{0}")]
    Argument(String),

    /// A device that is absent, out of memory or has failed.
    #[error("{0}")]
    Device(String),

    /// An error from candle.
    #[cfg(feature = "candle")]
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

impl Error {
    /// Says whose logits an [`Error::Logits`] is about. Other errors are unchanged.
    pub fn of_side(self, side: Side) -> Self {
        match self {
            Self::Logits { response, token, cause } => {
                Self::Logits { response, token, cause: format!("{side} {cause}") }
            }
            other => other,
        }
    }
}
