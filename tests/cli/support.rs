//! Running the command, and making files for it.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_frontier-opd");
pub const ROLLOUTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/rollouts.jsonl");
pub const TRIALS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/trials.jsonl");

pub fn in_repository(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).expect("output is UTF-8");
        Self { status: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, Some(0), "{}", self.err);
        self.out
    }

    #[track_caller]
    pub fn rows(self) -> Vec<Value> {
        parse(&self.ok())
    }

    /// Asserts this exit status, no results, and a message with all these words.
    #[track_caller]
    pub fn ends(self, status: i32, words: &[&str]) {
        assert_eq!((self.status, &*self.out), (Some(status), ""), "{}", self.err);
        for word in words {
            assert!(self.err.contains(word), "no {word:?} in {}", self.err);
        }
    }

    #[track_caller]
    pub fn fails(self, words: &[&str]) {
        self.ends(1, words);
    }
}

/// A temporary working folder.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> &Self {
        std::fs::write(self.path(name), bytes).unwrap();
        self
    }

    /// Saves a folder as the loop does. `run` is what its run.json says.
    pub fn save_run(&self, name: &str, rollouts: &[Value], trials: &[Value], run: Value) -> &Self {
        std::fs::create_dir_all(self.path(name)).unwrap();
        self.write(&format!("{name}/rollouts.jsonl"), lines(rollouts));
        self.write(&format!("{name}/trials.jsonl"), lines(trials));
        self.write(&format!("{name}/run.json"), run.to_string())
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let entries = self.0.path().read_dir().unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// `ROLLOUTS` and `TRIALS` among the words stand for the real files.
    pub fn command(&self, words: &str) -> Command {
        self.program(BINARY, words)
    }

    pub fn program(&self, program: &str, words: &str) -> Command {
        let mut command = Command::new(program);
        let word = |word| match word {
            "BINARY" => BINARY,
            "ROLLOUTS" => ROLLOUTS,
            "TRIALS" => TRIALS,
            word => word,
        };
        command.args(words.split_whitespace().map(word)).current_dir(self.0.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run(&self, words: &str) -> Ran {
        self.pipe(words, "")
    }

    pub fn pipe(&self, words: &str, input: impl AsRef<[u8]>) -> Ran {
        let mut child = self.command(words).spawn().unwrap();
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.as_ref());
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap().into()
        })
    }

    /// Runs a shell script in which `$0` is the command, and `$1` and `$2` are the real rollouts and trials.
    #[cfg(unix)]
    pub fn shell(&self, script: &str) -> Ran {
        let mut shell = Command::new("sh");
        shell.args(["-c", script, BINARY, ROLLOUTS, TRIALS]).current_dir(self.0.path()).output().unwrap().into()
    }
}

pub fn run(words: &str) -> Ran {
    Folder::new().run(words)
}

pub fn pipe(words: &str, input: impl AsRef<[u8]>) -> Ran {
    Folder::new().pipe(words, input)
}

pub fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn load(path: &str) -> Vec<Value> {
    parse(&std::fs::read_to_string(path).unwrap())
}

pub fn lines(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

/// The real rollouts, with each row changed.
pub fn altered(mut change: impl FnMut(usize, &mut Value)) -> String {
    let mut rows = load(ROLLOUTS);
    rows.iter_mut().enumerate().for_each(|(index, row)| change(index, row));
    lines(&rows)
}

pub fn remove(row: &mut Value, field: &str) -> Value {
    row.as_object_mut().unwrap().shift_remove(field).unwrap()
}

/// An eligible visit of one token, with `fields` added.
pub fn visit(turn: i64, state: impl Into<Value>, gap: f64, fields: Value) -> Value {
    let mut row = json!({
        "task": "t", "trajectory": 0, "turn": turn, "state": state.into(), "valid_actions": true,
        "replayable_prefix": true, "remaining_turns": 9, "student_logp": [-20.0], "teacher_logp": [-20.0 - gap],
    });
    row.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    row
}

/// Asserts that each row has the expected fields, with numbers within 1e-9.
#[track_caller]
pub fn assert_rows(found: &[Value], expected: &[Value]) {
    assert_eq!(found.len(), expected.len(), "{found:?}");
    for (found, expected) in found.iter().zip(expected) {
        for (field, value) in expected.as_object().unwrap() {
            match (found.get(field).and_then(Value::as_f64), value.as_f64()) {
                (Some(found), Some(value)) => approx::assert_abs_diff_eq!(found, value, epsilon = 1e-9),
                _ => assert_eq!(found.get(field), Some(value), "{field} of {found}"),
            }
        }
    }
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(bytes.as_ref(), 1).unwrap()
}

pub fn with_header(header: &Value, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// A safetensors file of `(name, dtype, shape, values)`, in which arrays fall at any alignment.
pub fn safetensors(arrays: &[(&str, &str, &[usize], &[f64])]) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::new());
    for &(name, dtype, shape, values) in arrays {
        let start = data.len();
        for &value in values {
            match dtype {
                "F64" => data.extend(value.to_le_bytes()),
                "F32" => data.extend((value as f32).to_le_bytes()),
                "I64" => data.extend((value as i64).to_le_bytes()),
                _ => data.push(value as u8),
            }
        }
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
    }
    with_header(&header, &data)
}

/// A zip file that holds the student's array as a .npy file with this header.
pub fn npz(header: &str, data: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file("student_logp.npy", zip::write::SimpleFileOptions::default()).unwrap();
    let length = (header.len() as u32).to_le_bytes();
    zip.write_all(&[b"\x93NUMPY\x02\x00", &length[..], header.as_bytes(), data].concat()).unwrap();
    zip.finish().unwrap().into_inner()
}
