//! The class `Ledger`. Its methods are described in `_native.pyi`.

use graftax_core::{Capture, EntryId, Hit, Path, Template};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyTuple};

use crate::arguments::{Selector, address, value_error};
use crate::jax::Object;
use crate::outline::{Outline, numbers};

#[pyclass(module = "graftax._native")]
pub struct Ledger(graftax_core::Ledger);

type Text = (String, Option<(usize, usize)>);
type Captured<'py> = (EntryId, Vec<Text>, Bound<'py, PyTuple>);

#[pymethods]
impl Ledger {
    #[new]
    fn new(old_params: &Outline) -> Self {
        Self(graftax_core::Ledger::new(old_params.leaf_paths()))
    }

    fn live(&self) -> Vec<EntryId> {
        self.0.live().map(|(id, _)| id).collect()
    }

    fn path(&self, entry: EntryId) -> PyResult<&str> {
        self.0.path(entry).map(Path::text).map_err(value_error)
    }

    fn keys<'py>(&self, py: Python<'py>, entry: EntryId) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.path(entry).map_err(value_error)?.keys())
    }

    fn select(&mut self, pattern: &Object<'_>) -> PyResult<Vec<EntryId>> {
        Ok(ids(&self.hits(pattern)?).collect())
    }

    fn captures<'py>(&mut self, pattern: &Object<'py>) -> PyResult<Vec<Captured<'py>>> {
        let hits = self.hits(pattern)?;
        let describe = |(id, hit): (EntryId, Hit)| {
            let path = self.0.path(id).map_err(value_error)?;
            let below: Vec<_> = path.below(hit.segments).collect();
            let texts = hit.captures.into_iter().map(|c| (c.text, c.choice));
            Ok((id, texts.collect(), PyTuple::new(pattern.py(), below)?))
        };
        hits.into_iter().map(describe).collect()
    }

    fn add(&mut self, path: &Object<'_>) -> PyResult<EntryId> {
        self.0.add(address(path)?.into_path()).map_err(value_error)
    }

    fn remove(&mut self, entries: Vec<EntryId>) -> PyResult<()> {
        self.0.remove(&entries).map_err(value_error)
    }

    fn rename(&mut self, old: &Object<'_>, new: &Object<'_>) -> PyResult<Vec<EntryId>> {
        let (hits, new) = (self.hits(old)?, address(new)?);
        let done = Template::parse(&new).and_then(|new| self.0.rename(&hits, &new));
        done.map(|()| ids(&hits).collect()).map_err(value_error)
    }

    fn copy(&mut self, old: &Object<'_>, new: &Object<'_>) -> PyResult<Vec<(EntryId, EntryId)>> {
        let (hits, new) = (self.hits(old)?, address(new)?);
        let copies = Template::parse(&new).and_then(|new| self.0.copy(&hits, &new));
        Ok(ids(&hits).zip(copies.map_err(value_error)?).collect())
    }

    #[pyo3(name = "match")]
    fn assign<'py>(&self, py: Python<'py>, new: &Outline) -> PyResult<Bound<'py, PyByteArray>> {
        let leaves: Vec<_> = new.leaf_paths().collect();
        Ok(numbers(py, self.0.assign(&leaves).map_err(value_error)?))
    }
}

impl Ledger {
    fn hits(&mut self, pattern: &Object<'_>) -> PyResult<Vec<(EntryId, Hit)>> {
        let selector = Selector::new(pattern)?;
        let mut hits = Vec::new();
        for id in self.0.candidates(&selector.literals()) {
            let path = self.0.path(id).map_err(value_error)?;
            hits.extend(selector.hit(path)?.map(|hit| (id, hit)));
        }
        Ok(hits)
    }
}

fn ids(hits: &[(EntryId, Hit)]) -> impl Iterator<Item = EntryId> {
    hits.iter().map(|&(id, _)| id)
}

#[pyfunction]
pub fn blanks(template: &Object<'_>) -> PyResult<usize> {
    let name = address(template)?;
    Ok(Template::parse(&name).map_err(value_error)?.blanks())
}

#[pyfunction]
pub fn filled<'py>(template: &Object<'py>, captures: Vec<Text>) -> PyResult<Bound<'py, PyTuple>> {
    let capture = |(text, choice)| Capture { text, choice };
    let captures: Vec<_> = captures.into_iter().map(capture).collect();
    let name = address(template)?;
    let path = Template::parse(&name).and_then(|name| name.fill(&captures));
    PyTuple::new(template.py(), path.map_err(value_error)?.keys())
}
