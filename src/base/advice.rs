//! Advice that names a setting, which each front end spells in its own way.

use super::text::excerpt;

/// Who reads a message, and so how the settings in it are spelt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wording {
    /// The command's flags, as in `--skip-invalid`.
    #[default]
    Flags,
    /// The Python package's arguments, as in `on_invalid="skip"`.
    Python,
    /// This crate's options, as in `OnInvalid::Skip`.
    Rust,
}

/// Something that the caller can pass or run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// Read a field under another name.
    Field {
        /// The standard name.
        field: &'static str,
        /// The user's name. Empty says that there is no such field.
        name: String,
    },
    /// Names of the user's own, for any fields.
    Fields,
    /// A file with the other fields of an array file's responses.
    Meta,
    /// Leave invalid responses unscored.
    SkipInvalid,
    /// Give the task 0 to records that have none.
    SingleTask,
    /// Take absent flags as true.
    AssumeEligible,
    /// Let the guard pass the kind of finding that has this name.
    Allow(&'static str),
    /// Turn the guard off.
    AllowSuspect,
    /// Ask for fewer fields. Each command knows what it needs, so there is no flag for this.
    LowerNeeds,
    /// Run the check.
    Check,
}

impl Setting {
    /// What to type, if this front end has the setting.
    pub fn worded(&self, wording: Wording) -> Option<String> {
        let [flag, python, rust] = match self {
            Self::Field { field, name } => return Some(renaming(field, &excerpt(name), wording)),
            Self::Allow(kind) => return Some(allowing(kind, wording)),
            Self::Fields => ["--field", "fields=", "Fields::rename"],
            Self::Meta => ["--meta FILE", "meta=", "ReadOptions::meta"],
            Self::SkipInvalid => ["--skip-invalid", "on_invalid=\"skip\"", "OnInvalid::Skip"],
            Self::SingleTask => ["--single-task", "single_task=True", "single_task: true"],
            Self::AssumeEligible => ["--assume-eligible", "assume_eligible=True", "assume_eligible: true"],
            Self::AllowSuspect => ["--allow-suspect", "allow_suspect=True", "allow_suspect: true"],
            Self::LowerNeeds => ["", "needs=\"ids\" or needs=\"scores\"", "Needs::Ids or Needs::Scores"],
            Self::Check => ["`frontier-opd check`", "frontier_opd.check", "check::check"],
        };
        let spelt = match wording {
            Wording::Flags => flag,
            Wording::Python => python,
            Wording::Rust => rust,
        };
        (!spelt.is_empty()).then(|| spelt.into())
    }
}

fn allowing(kind: &str, wording: Wording) -> String {
    match wording {
        Wording::Flags => format!("--allow {kind}"),
        Wording::Python => format!("allow_suspect=[{kind:?}]"),
        Wording::Rust => format!("allow: vec![Kind::guarded({kind:?})?]"),
    }
}

/// Quoted so that a name from the user's data stays text when it is pasted.
fn renaming(field: &str, name: &str, wording: Wording) -> String {
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "_.-/".contains(c));
    match wording {
        Wording::Flags if is_plain => format!("--field {field}={name}"),
        Wording::Flags => format!("--field '{field}={}'", name.replace('\'', r"'\''")),
        Wording::Python => format!("fields={{\"{field}\": {}}}", serde_json::Value::from(name)),
        Wording::Rust => format!("fields.rename({field:?}, {name:?})"),
    }
}

/// One sentence: its text, and then any one of its settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advice {
    /// Such as "To score every token, pass".
    pub text: String,
    /// The alternatives that end the sentence. There may be none.
    pub settings: Vec<Setting>,
}

impl Advice {
    /// The sentence, without its full stop. `None` if this front end lacks one of the settings.
    pub fn worded(&self, wording: Wording) -> Option<String> {
        let settings: Vec<_> = self.settings.iter().map(|setting| setting.worded(wording)).collect::<Option<_>>()?;
        Some(if settings.is_empty() { self.text.clone() } else { format!("{} {}", self.text, settings.join(" or ")) })
    }
}
