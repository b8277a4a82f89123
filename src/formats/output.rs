//! How lines of JSON are written to a file, which its name decides.

use std::io::{self, Write};
use std::path::Path;

use flate2::write::GzEncoder;

use super::parquet::write::ParquetOutput;

pub(crate) type Sink = Box<dyn Write + Send>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Encoding {
    Plain,
    Gzip,
    Zstd,
    Parquet,
}

impl Encoding {
    /// The error is an ending that promises a format that is not written.
    pub fn of(path: &Path) -> Result<Self, String> {
        const NOT_WRITTEN: [&str; 13] =
            ["safetensors", "npz", "npy", "pt", "pth", "pkl", "pickle", "csv", "arrow", "feather", "bz2", "xz", "zip"];
        let ending = |path: &Path| path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let (last, inner) = (ending(path), ending(&path.with_extension("")));
        match last.as_str() {
            "gz" | "zst" if inner == "parquet" || NOT_WRITTEN.contains(&inner.as_str()) => {
                Err(format!("{inner}.{last}"))
            }
            "gz" => Ok(Self::Gzip),
            "zst" => Ok(Self::Zstd),
            "parquet" => Ok(Self::Parquet),
            other if NOT_WRITTEN.contains(&other) => Err(last),
            _ => Ok(Self::Plain),
        }
    }

    pub fn encoder(self, sink: Sink) -> io::Result<Encoder> {
        Ok(match self {
            Self::Plain => Encoder::Plain(sink),
            Self::Gzip => Encoder::Gzip(GzEncoder::new(sink, flate2::Compression::default())),
            Self::Zstd => {
                let mut encoder = zstd::Encoder::new(sink, zstd::DEFAULT_COMPRESSION_LEVEL)?;
                encoder.include_checksum(true)?;
                Encoder::Zstd(encoder)
            }
            Self::Parquet => Encoder::Parquet(ParquetOutput::new(sink)),
        })
    }
}

pub(crate) enum Encoder {
    Plain(Sink),
    Gzip(GzEncoder<Sink>),
    Zstd(zstd::Encoder<'static, Sink>),
    Parquet(ParquetOutput),
}

impl Encoder {
    /// Writes all that is still held, and whatever ends the format.
    pub fn finish(&mut self) -> io::Result<()> {
        match self {
            Self::Plain(sink) => sink.flush(),
            Self::Gzip(encoder) => encoder.try_finish(),
            Self::Zstd(encoder) => encoder.do_finish(),
            Self::Parquet(output) => output.finish(),
        }
    }
}

impl Write for Encoder {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Plain(sink) => sink.write(bytes),
            Self::Gzip(encoder) => encoder.write(bytes),
            Self::Zstd(encoder) => encoder.write(bytes),
            Self::Parquet(output) => output.lines.write(bytes),
        }
    }

    /// Only [`Encoder::finish`] makes the output whole.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
