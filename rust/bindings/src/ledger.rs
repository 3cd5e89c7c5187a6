//! The class `Ledger`. Its methods are described in `_native.pyi`.

use graftax_core::{EntryId, Hit, Path, ROOT, Template};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{Selector, address, value_error};
use crate::jax::Object;
use crate::walk::walk;

#[pyclass(module = "graftax._native")]
pub struct Ledger(graftax_core::Ledger);

type Captured<'py> = (EntryId, Vec<String>, Bound<'py, PyTuple>);

#[pymethods]
impl Ledger {
    #[new]
    fn new(old_params: &Object<'_>) -> PyResult<Self> {
        Ok(Self(graftax_core::Ledger::new(leaf_paths(old_params)?)))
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

    fn select(&self, pattern: &Object<'_>) -> PyResult<Vec<EntryId>> {
        Ok(ids(&self.hits(pattern)?).collect())
    }

    fn captures<'py>(&self, pattern: &Object<'py>) -> PyResult<Vec<Captured<'py>>> {
        let describe = |(id, hit): (EntryId, Hit)| {
            let path = self.0.path(id).map_err(value_error)?;
            let below: Vec<_> = path.below(hit.segments).collect();
            let texts = hit.captures.into_iter().map(|capture| capture.text);
            Ok((id, texts.collect(), PyTuple::new(pattern.py(), below)?))
        };
        self.hits(pattern)?.into_iter().map(describe).collect()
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
    fn assign(&self, new_params: &Object<'_>) -> PyResult<Vec<Option<EntryId>>> {
        self.0.assign(&leaf_paths(new_params)?).map_err(value_error)
    }
}

impl Ledger {
    fn hits(&self, pattern: &Object<'_>) -> PyResult<Vec<(EntryId, Hit)>> {
        let selector = Selector::new(pattern)?;
        let mut hits = Vec::new();
        for (id, path) in self.0.live() {
            hits.extend(selector.hit(path)?.map(|hit| (id, hit)));
        }
        Ok(hits)
    }
}

fn ids(hits: &[(EntryId, Hit)]) -> impl Iterator<Item = EntryId> {
    hits.iter().map(|&(id, _)| id)
}

fn leaf_paths(tree: &Object<'_>) -> PyResult<Vec<Path>> {
    let arena = walk(tree, None, drop)?.arena;
    Ok(arena.leaves(ROOT).map(|id| arena.path(id)).collect())
}
