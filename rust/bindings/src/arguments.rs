//! Keys, paths and patterns as Python gives them, and errors as Python expects them.

use std::borrow::Cow;

use graftax_core::{Address, Arena, Capture, Error, Hit, NodeId, Path, Pattern};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyString, PyTuple};

use crate::jax::{self, Object};

/// A key in the message cannot break its line or steer a terminal.
pub fn value_error(error: Error) -> PyErr {
    let shown = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    PyValueError::new_err(error.to_string().chars().map(shown).collect::<String>())
}

/// How a key reads in a path.
#[inline]
pub fn key_text<'a>(key: &'a Object<'_>) -> PyResult<Cow<'a, str>> {
    match key.cast::<PyString>() {
        Ok(text) => Ok(text.to_string_lossy()),
        Err(_) => Ok(key.str()?.to_string_lossy().into_owned().into()),
    }
}

pub fn address(path: &Object<'_>) -> PyResult<Address> {
    if path.is_instance_of::<PyString>() {
        return Ok(Address::Spelled(key_text(path)?.into_owned()));
    }
    if path.is_exact_instance_of::<PyInt>() {
        return Ok(Address::Exact(Path::from_iter([key_text(path)?])));
    }
    let Ok(keys) = path.cast::<PyTuple>() else {
        return Err(PyTypeError::new_err(format!(
            "A path is a string such as 'head/kernel' or a tuple of keys, and a pattern may also \
             be a compiled regular expression. Got an object of type {}.",
            path.get_type().name()?
        )));
    };
    let mut exact = Path::default();
    for entry in keys {
        let key = if entry.get_type().name()? == "NamedTupleKey" {
            entry.getattr("name")?
        } else {
            jax::entry_key(&entry)?.0
        };
        exact.push(&key_text(&key)?);
    }
    Ok(Address::Exact(exact))
}

/// Any form of pattern.
pub enum Selector<'py> {
    Glob(Pattern),
    Exact(Path),
    Regex(Object<'py>),
}

impl<'py> Selector<'py> {
    pub fn new(pattern: &Object<'py>) -> PyResult<Self> {
        if is_regex(pattern)? {
            return Ok(Self::Regex(pattern.clone()));
        }
        Ok(match address(pattern)? {
            Address::Spelled(text) => Self::Glob(Pattern::parse(&text).map_err(value_error)?),
            Address::Exact(path) => Self::Exact(path),
        })
    }

    /// The outermost nodes that match.
    pub fn select(&self, arena: &Arena) -> PyResult<Vec<NodeId>> {
        match self {
            Self::Glob(pattern) => Ok(arena.select(pattern)),
            Self::Exact(path) => {
                let found = arena.locate(&Address::Exact(path.clone()));
                Ok(Vec::from_iter(found.map_err(value_error)?))
            }
            Self::Regex(regex) => arena.select_by(|text| Ok(!fullmatch(regex, text)?.is_none())),
        }
    }

    /// Rows of segments. A path can match only if it has every segment of some row.
    pub fn literals(&self) -> Vec<Vec<&str>> {
        match self {
            Self::Glob(pattern) => pattern.literals().map(Iterator::collect).collect(),
            Self::Exact(path) => vec![path.segments().collect()],
            Self::Regex(_) => vec![Vec::new()],
        }
    }

    /// The match of the start of `path`. A regular expression's groups are its captures.
    pub fn hit(&self, path: &Path) -> PyResult<Option<Hit>> {
        let regex = match self {
            Self::Glob(pattern) => return Ok(pattern.hit(path)),
            Self::Exact(start) => return Ok(Hit::exact(start, path)),
            Self::Regex(regex) => regex,
        };
        for (segments, text) in path.prefixes().enumerate() {
            let found = fullmatch(regex, text)?;
            if !found.is_none() {
                let groups: Vec<String> = found.call_method1("groups", ("",))?.extract()?;
                let capture = |text| Capture { text, choice: None };
                let captures = groups.into_iter().map(capture).collect();
                return Ok(Some(Hit { segments, captures }));
            }
        }
        Ok(None)
    }
}

/// Any form of pattern as text, to compare with paths.
pub fn pattern_text(pattern: &Object<'_>) -> PyResult<String> {
    if is_regex(pattern)? {
        let source = pattern.getattr("pattern")?;
        return Ok(key_text(&source)?.replace(".*", "*"));
    }
    Ok(address(pattern)?.into_path().text().to_owned())
}

fn is_regex(pattern: &Object<'_>) -> PyResult<bool> {
    Ok(!pattern.is_instance_of::<PyString>()
        && pattern.is_instance(&pattern.py().import("re")?.getattr("Pattern")?)?)
}

fn fullmatch<'py>(regex: &Object<'py>, text: &str) -> PyResult<Object<'py>> {
    regex.call_method1(intern!(regex.py(), "fullmatch"), (text,))
}
