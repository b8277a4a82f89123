//! Whether a response has scores, and whose value is at fault if it has none.

use std::fmt;

/// Whether a response has scores, and if not, why.
// The discriminants are the `Status` codes of kernels/score.cuh, and the values of Python's `Status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, bytemuck::NoUninit, bytemuck::CheckedBitPattern)]
#[repr(u8)]
pub enum Status {
    /// Scored.
    Ok,
    /// No active token. Never an error.
    Empty,
    /// An active value is NaN or infinite.
    NonFinite,
    /// An active value is above 2^-10. A smaller excess is rounding, and is used as it is.
    Positive,
    /// An active value is -8192 or lower: servers write -9999 for minus infinity.
    StandIn,
    /// A mask value is neither 0 nor 1. Seen only from calls that do not wait for the GPU.
    BadMask,
    /// A length, offset or span does not fit. Seen only from calls that do not wait for the GPU.
    BadLayout,
}

impl Status {
    /// The name used in files, such as `non_finite`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Empty => "empty",
            Self::NonFinite => "non_finite",
            Self::Positive => "positive",
            Self::StandIn => "stand_in",
            Self::BadMask => "bad_mask",
            Self::BadLayout => "bad_layout",
        }
    }

    /// Whether the data is at fault: any status but `Ok` and `Empty`.
    pub const fn is_invalid(self) -> bool {
        !matches!(self, Self::Ok | Self::Empty)
    }

    /// Words that can follow the offending value in a message.
    pub const fn explanation(self) -> &'static str {
        match self {
            Self::NonFinite => "is not finite",
            Self::Positive => "is positive, so it may be a logit, a probability or a loss",
            Self::StandIn => "is -8192 or lower, a server's stand-in for minus infinity",
            _ => "cannot be scored",
        }
    }
}

impl serde::Serialize for Status {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// The student or the teacher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The model being trained.
    Student,
    /// The model it learns from.
    Teacher,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Student { "student" } else { "teacher" })
    }
}
