//! Each folder of src/ imports only from those before it in `ROOMS`. docs/development.md says what each holds.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

const ROOMS: [&str; 7] = ["base", "method", "ops", "records", "formats", "checks", "dataset"];
/// Readers do not score, and the check does not read.
const FORBIDDEN: [(&str, &str); 3] = [("records", "ops"), ("formats", "ops"), ("checks", "formats")];

fn code(path: &Path) -> String {
    let text = fs::read_to_string(path).unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The first name of each path that `code` starts with `crate::`, as in `crate::a::b` and `crate::{a::b, C}`.
fn imported(code: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        names.extend(words(path).next());
        let mut depth = 0;
        for (at, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (..=0, _) => break,
                (1, ',') if !path[at + 1..].trim_start().starts_with('}') => names.extend(words(&path[at..]).next()),
                _ => {}
            }
        }
    }
    names
}

#[test]
fn imports_go_one_way() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    // The room of each name that lib.rs exports.
    let lib = code(&src.join("lib.rs"));
    let mut homes = HashMap::from([("io", "dataset"), ("check", "dataset")]);
    for export in lib.split("\npub use ").skip(1) {
        let mut names = words(export.split_once(';').unwrap().0);
        let room = names.next().unwrap();
        homes.extend(names.filter(|name| !ROOMS.contains(name)).map(|name| (name, room)));
    }
    assert_eq!((homes["Error"], homes["response_scores"]), ("base", "ops"));

    let mut wrong = Vec::new();
    for (index, room) in ROOMS.into_iter().enumerate() {
        for file in sources(&src.join(room)) {
            for name in imported(&code(&file)) {
                let home = homes.get(name).copied().unwrap_or(name);
                if !ROOMS[..=index].contains(&home) || FORBIDDEN.contains(&(room, home)) {
                    wrong.push(format!("{} imports {name}, which is in {home}", file.display()));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn every_form_of_import_is_seen() {
    let code = "use crate::a::{b, c};\nuse crate::{\n    D, e::{f, g},\n};\nfn h() { crate::i(j, k) }";
    assert_eq!(imported(code), ["a", "D", "e", "i"]);
}

/// The modules of src/formats, in groups. Each imports only from the groups before its own.
const FORMATS: [&[&str]; 7] = [
    &["block", "panics", "pickle", "watch"],
    &["storage"],
    &["json"],
    &["table"],
    &["arrays", "arrow", "parquet"],
    &["output", "source"],
    &["input"],
];

#[test]
fn imports_go_one_way_within_formats() {
    let formats = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/formats");
    let group = |module: &str| FORMATS.iter().position(|group| group.contains(&module));
    for file in sources(&formats).into_iter().filter(|file| *file != formats.join("mod.rs")) {
        let path = file.strip_prefix(&formats).unwrap().with_extension("");
        let module = path.iter().next().unwrap().to_str().unwrap();
        // In these files, `super` is formats itself.
        let is_outermost = path.iter().count() == 1 || path.ends_with("mod");
        let code = code(&file).replace("crate::formats::", "formats::").replace("crate::", "");
        let code = if is_outermost { code.replace("super::", "formats::") } else { code };
        for name in imported(&code.replace("formats::", "crate::")) {
            let is_earlier = group(name).is_some_and(|theirs| theirs < group(module).unwrap());
            assert!(name == module || is_earlier, "{} imports {name}", file.display());
        }
    }
}
