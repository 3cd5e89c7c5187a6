//! What can go wrong, in words for the user.

use std::fmt;

use crate::Path;

#[derive(Debug, PartialEq, Eq)]
pub enum Error {
    /// A pattern or a new name is malformed, or past a limit.
    Pattern { pattern: String, problem: String },
    /// Two entries would end at one path. `first` and `second` say where they come from.
    Collision {
        target: String,
        first: String,
        second: String,
    },
    /// Two places are spelled alike.
    Ambiguous(Path, Path),
    /// The ledger has no such entry.
    UnknownEntry(usize),
}

impl Error {
    pub(crate) fn pattern(pattern: &str, problem: impl Into<String>) -> Self {
        const SHOWN: usize = 80;
        let mut shown: String = pattern.chars().take(SHOWN).collect();
        if shown.len() < pattern.len() {
            shown.push_str("...");
        }
        Self::Pattern {
            pattern: shown,
            problem: problem.into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pattern { pattern, problem } => write!(f, "The pattern '{pattern}' {problem}."),
            Self::Collision {
                target,
                first,
                second,
            } => write!(
                f,
                "'{first}' and '{second}' would both be at '{target}'. Give them different \
                 names, or drop one first."
            ),
            Self::Ambiguous(a, b) => write!(
                f,
                "The path '{}' is ambiguous: it spells both {a} and {b}. Give a tuple of keys, \
                 which is always exact.",
                a.text()
            ),
            Self::UnknownEntry(id) => write!(f, "The ledger has no entry {id}."),
        }
    }
}

impl std::error::Error for Error {}
