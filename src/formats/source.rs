//! Opens a file, and tells its format from its first bytes.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use super::arrow::{self, Batches};
use super::storage::{Storage, read_error};
use super::{Arrays, Watch};
use crate::base::text::printable;
use crate::{Cause, Error, Place, Result};

pub(crate) type Stream = Box<dyn Read + Send>;

pub(crate) enum Content {
    /// UTF-8, with no byte-order mark. In memory, records have rows and not lines.
    Json {
        stream: Stream,
        in_memory: bool,
    },
    Arrays(Arrays),
    Parquet(Storage),
    Arrow(Batches),
}

/// An input, opened.
pub(crate) struct Source {
    pub name: Arc<str>,
    pub content: Content,
    /// The size, unless the input is a stream or is compressed as a whole.
    pub bytes: Option<u64>,
    pub stamp: Option<Stamp>,
}

/// A regular file's size and time of writing when it was opened.
#[derive(Clone)]
pub(crate) struct Stamp {
    name: Arc<str>,
    file: Arc<File>,
    bytes: u64,
    written: Option<SystemTime>,
}

impl Stamp {
    fn of(name: &Arc<str>, file: &Arc<File>) -> Option<Self> {
        let metadata = file.metadata().ok().filter(|metadata| metadata.is_file())?;
        Some(Self { name: name.clone(), file: file.clone(), bytes: metadata.len(), written: metadata.modified().ok() })
    }

    /// Fails if the file has been written to since. What was read may then be a mix of old and new.
    pub fn verify(&self) -> Result<()> {
        match Self::of(&self.name, &self.file) {
            Some(now) if (now.bytes, now.written) == (self.bytes, self.written) => Ok(()),
            _ => Err(Place::whole(&self.name)
                .fault(Cause::Changed)
                .advise("Wait until it is written, or write it under another name and then rename it", [])
                .into()),
        }
    }
}

/// A stream that reports its progress, and that ends in an error once the read is cancelled.
struct Watched(Stream, Watch);

impl Read for Watched {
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

pub(crate) fn display_name(path: &Path) -> Arc<str> {
    if path == Path::new("-") { "standard input".into() } else { printable(&path.to_string_lossy()).into() }
}

impl Source {
    /// `-` is standard input.
    pub(super) fn open(path: &Path, watch: &Watch) -> Result<Self> {
        let name = display_name(path);
        if path == Path::new("-") {
            // The shell may have given a regular file.
            #[cfg(unix)]
            let file = std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned().ok().map(File::from);
            #[cfg(not(unix))]
            let file = None;
            let stamp = file.and_then(|file| Stamp::of(&name, &Arc::new(file)));
            let content = sniff(&name, Box::new(Watched(Box::new(io::stdin()), watch.clone())), &mut None)?;
            return Ok(Self { name, content, bytes: None, stamp });
        }
        let file = Arc::new(File::open(path).map_err(|source| Error::Io { path: name.to_string(), source })?);
        let stamp = Stamp::of(&name, &file);
        let whole = |stamp: &Stamp| Storage::File {
            file: file.clone(),
            range: 0..stamp.bytes,
            progress: watch.progress.clone(),
        };
        let mut plain = stamp.as_ref().map(whole);
        let content = sniff(&name, Box::new(Watched(Box::new(file), watch.clone())), &mut plain);
        stamp.iter().try_for_each(Stamp::verify)?;
        Ok(Self { name, content: content?, bytes: plain.map(|storage| storage.len()), stamp })
    }
}

/// `plain` holds the same bytes as `stream` if that is a regular file. It is emptied if they are compressed.
fn sniff(name: &str, mut stream: Stream, plain: &mut Option<Storage>) -> Result<Content> {
    const WRAPPINGS: usize = 3;
    /// The largest window that zstd's `--long` writes. The library's default refuses those above 27.
    const ZSTD_WINDOW_LOG: u32 = if usize::BITS == 64 { 31 } else { 30 };
    let failed = |source| read_error(name, source);
    let refuse = |cause: &str| Err(Place::whole(name).error(cause));
    for _ in 0..=WRAPPINGS {
        let mut head = Vec::new();
        stream.by_ref().take(9).read_to_end(&mut head).map_err(failed)?;
        stream = Box::new(Cursor::new(head.clone()).chain(stream));
        let whole = |stream| plain.clone().map_or_else(|| Storage::spool(name, stream), Ok);
        return Ok(match head[..] {
            // First, because the header's length can look like any other signature.
            [_, _, _, _, 0, 0, 0, 0, b'{'] => Content::Arrays(Arrays::Safetensors(whole(stream)?)),
            [0x1f, 0x8b, ..] => {
                (stream, *plain) = (Box::new(flate2::read::MultiGzDecoder::new(stream)), None);
                continue;
            }
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                let mut decoder = zstd::Decoder::new(stream).map_err(failed)?;
                decoder.window_log_max(ZSTD_WINDOW_LOG).map_err(failed)?;
                (stream, *plain) = (Box::new(decoder), None);
                continue;
            }
            [b'P', b'K', 3 | 5, 4 | 6, ..] => Content::Arrays(Arrays::Npz(whole(stream)?)),
            [b'P', b'A', b'R', b'1' | b'E', ..] => Content::Parquet(whole(stream)?),
            [b'A', b'R', b'R', b'O', b'W', b'1', ..] => Content::Arrow(arrow::file(name, &whole(stream)?)?),
            // A marker, and then a length that is not negative.
            [0xff, 0xff, 0xff, 0xff, _, _, _, 0..=0x7f, ..] => Content::Arrow(arrow::stream(name, stream)?),
            [0x80, 2..=5, ..] => return refuse(&pickle_advice(name)),
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => return refuse(NPY_ADVICE),
            [b'B', b'Z', b'h', ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
                return refuse("only gzip and zstd are read: decompress it first, or pipe it to -");
            }
            _ if name.ends_with(".safetensors") => Content::Arrays(Arrays::Safetensors(whole(stream)?)),
            _ if name.ends_with(".npz") => Content::Arrays(Arrays::Npz(whole(stream)?)),
            _ if [".pt", ".pth", ".pkl", ".pickle"].iter().any(|end| name.ends_with(end)) => {
                return refuse(&pickle_advice(name));
            }
            _ => {
                let text =
                    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(stream);
                Content::Json { stream: Box::new(text), in_memory: false }
            }
        });
    }
    refuse(&format!("the file is compressed more than {WRAPPINGS} times over"))
}

const NPY_ADVICE: &str = "a .npy file holds one array, and two are needed. Save them together:\n\n    \
    numpy.savez(\"rollouts.npz\", student_logp=student, teacher_logp=teacher, mask=mask)";

pub(super) fn pickle_advice(name: &str) -> String {
    let load = match name.ends_with(".pkl") || name.ends_with(".pickle") {
        true => format!("import json, pickle\n    data = pickle.load(open({name:?}, \"rb\"))"),
        false => {
            format!("import json, torch\n    data = torch.load({name:?}, map_location=\"cpu\", weights_only=True)")
        }
    };
    format!(
        "this is a pickle. Loading one can run any code, so it is never loaded here. \
        If you trust it, convert it in Python:\n\n    {load}{RECORDS_TO_JSONL}"
    )
}

/// Writes `data`: a dump of slime, a list of records, a DataFrame, or a dict of columns whose other entries hold for
/// every row.
const RECORDS_TO_JSONL: &str = r#"
    if isinstance(data, dict) and "rollout_id" in data and data.keys() & {"samples", "rollout_data"}:
        from frontier_opd.adapters import from_slime
        data = from_slime(data).columns()
    data = data.to_dict("records") if hasattr(data, "columns") else data
    if isinstance(data, dict):
        columns = {k: v for k, v in data.items() if isinstance(v, (list, tuple)) or getattr(v, "ndim", 0)}
        data = [data | dict(zip(columns, row)) for row in zip(*columns.values(), strict=True)]

    lines = [json.dumps(row, default=lambda value: value.tolist()) + "\n" for row in data]
    open("converted.jsonl", "x").writelines(lines)"#;
