//! Opens a file, and tells its format from its first bytes.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use super::arrays::Arrays;
use super::arrow::{self, Batches};
use super::block::Blocks;
use super::json::{self, Splitter};
use super::parquet;
use super::pickle::pickle_advice;
use super::storage::{Storage, Stream, display_name, read_error};
use super::watch::{Watch, Watched};
use crate::records::Rules;
use crate::{Cause, Error, Place, Result};

pub(crate) enum Content {
    Json(Box<Splitter>),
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
            let content = sniff(&name, Box::new(Watched(io::stdin(), watch.clone())), &mut None, watch)?;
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
        let content = sniff(&name, Box::new(Watched(file, watch.clone())), &mut plain, watch);
        stamp.iter().try_for_each(Stamp::verify)?;
        Ok(Self { name, content: content?, bytes: plain.map(|storage| storage.len()), stamp })
    }

    /// Whether this is a safetensors or npz file, which a meta file may describe.
    pub fn is_array_file(&self) -> bool {
        matches!(self.content, Content::Arrays(Arrays::Safetensors(_) | Arrays::Npz(_)))
    }

    /// The records, in blocks of about `block_tokens` where the format can tell. `meta` is for arrays alone.
    pub fn blocks<'a>(self, meta: Option<Source>, rules: &'a Rules, block_tokens: usize) -> Result<Blocks<'a>> {
        let name = self.name;
        match self.content {
            Content::Json(text) => Ok(json::blocks(*text, rules)),
            Content::Arrays(arrays) => {
                arrays.blocks(&name, meta.map(Self::into_meta).transpose()?, rules, block_tokens)
            }
            Content::Parquet(storage) => parquet::blocks(name, storage, rules, block_tokens),
            Content::Arrow(batches) => Ok(arrow::blocks(name, batches, rules, block_tokens)),
        }
    }

    fn into_meta(self) -> Result<Box<Splitter>> {
        match self.content {
            Content::Json(text) => Ok(text),
            _ => Err(Place::whole(&self.name).error("a meta file must be JSON Lines")),
        }
    }
}

/// `plain` holds the same bytes as `stream` if that is a regular file. It is emptied if they are compressed.
fn sniff(name: &str, mut stream: Stream, plain: &mut Option<Storage>, watch: &Watch) -> Result<Content> {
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
            [0xff, 0xff, 0xff, 0xff, _, _, _, 0..=0x7f, ..] => Content::Arrow(arrow::stream(name, stream, watch)?),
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
                Content::Json(Box::new(Splitter::new(name.into(), Box::new(text), false)))
            }
        });
    }
    refuse(&format!("the file is compressed more than {WRAPPINGS} times over"))
}

const NPY_ADVICE: &str = "a .npy file holds one array, and two are needed. Save them together:\n\n    \
    numpy.savez(\"rollouts.npz\", student_logp=student, teacher_logp=teacher, mask=mask)";
