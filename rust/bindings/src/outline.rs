//! The class `Outline`, with which surgery lines trees up. Its methods are described in `_native.pyi`.

use std::collections::HashMap;

use graftax_core::{NodeId, Path, ROOT};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyTuple, PyType};

use crate::classes::Kind;
use crate::jax::Object;
use crate::walk::{Layout, walk};

#[pyclass(frozen, module = "graftax._native")]
pub struct Outline {
    layout: Layout,
    leaves: Vec<NodeId>,
}

type Keys<'py> = Bound<'py, PyTuple>;
type Numbers<'py> = Bound<'py, PyByteArray>;

#[pymethods]
impl Outline {
    #[staticmethod]
    fn of<'py>(tree: &Object<'py>) -> PyResult<(Self, Vec<Object<'py>>)> {
        let mut found = Vec::new();
        let mut layout = walk(tree, None, |leaf| found.push(leaf))?;
        layout.keys = Vec::new();
        let leaves = layout.arena.leaves(ROOT).collect();
        Ok((Self { layout, leaves }, found))
    }

    fn classes<'py>(&self, py: Python<'py>) -> Vec<Bound<'py, PyType>> {
        let containers = self.layout.classes.iter().filter(|c| c.kind != Kind::Leaf);
        containers.map(|c| c.object.bind(py).clone()).collect()
    }

    fn container<'py>(
        &self,
        py: Python<'py>,
        node: NodeId,
    ) -> PyResult<Option<Bound<'py, PyType>>> {
        let class = self.layout.class(self.checked(node)?);
        Ok((class.kind != Kind::Leaf).then(|| class.object.bind(py).clone()))
    }

    fn children<'py>(&self, py: Python<'py>, node: NodeId) -> PyResult<Vec<(Object<'py>, NodeId)>> {
        let arena = &self.layout.arena;
        let step = |id| match arena.key(id).parse::<usize>() {
            Ok(position) if !arena.is_named(id) => position.into_bound_py_any(py),
            _ => arena.key(id).into_bound_py_any(py),
        };
        let children = arena.children(self.checked(node)?);
        children.map(|id| Ok((step(id)?, id))).collect()
    }

    fn leaves(&self, node: NodeId) -> PyResult<(usize, usize)> {
        let arena = &self.layout.arena;
        let (before, nodes) = (arena.leaves_before(), arena.subtree(self.checked(node)?));
        Ok((before[nodes.start], before[nodes.end]))
    }

    fn keys<'py>(&self, py: Python<'py>, leaf: usize) -> PyResult<Keys<'py>> {
        let arena = &self.layout.arena;
        let node = self.checked(self.leaves.get(leaf).copied().unwrap_or(usize::MAX))?;
        PyTuple::new(py, arena.descent(node).iter().map(|&n| arena.key(n)))
    }

    fn owners<'py>(
        &self,
        py: Python<'py>,
        node: NodeId,
        params: &Self,
    ) -> PyResult<(Numbers<'py>, Numbers<'py>, Vec<Keys<'py>>)> {
        let arena = &self.layout.arena;
        let owners = params.layout.arena.owners(arena, self.checked(node)?);
        let (mut known, mut all) = (HashMap::new(), Vec::new());
        let mut parts = Vec::with_capacity(owners.len());
        let (mut keys, mut last) = (Vec::new(), None::<(Vec<&str>, usize)>);
        for (leaf, owner) in arena.leaves(node).zip(&owners) {
            let upwards = || std::iter::successors(Some(leaf), |&n| arena.parent(n));
            let depth = upwards().take_while(|&n| n != node).count();
            let between = upwards().take(depth - owner.map_or(0, |(_, above)| above));
            keys.clear();
            keys.extend(between.map(|n| arena.key(n)));
            keys.reverse();
            // Nearly always, the keys are those of the leaf before.
            if last.as_ref().is_none_or(|(before, _)| *before != keys) {
                if !known.contains_key(&keys) {
                    known.insert(keys.clone(), all.len());
                    all.push(PyTuple::new(py, &keys)?);
                }
                last = Some((keys.clone(), known[&keys]));
            }
            parts.push(last.as_ref().map(|&(_, part)| part));
        }
        let owners = owners.into_iter().map(|owner| owner.map(|(leaf, _)| leaf));
        Ok((numbers(py, owners), numbers(py, parts), all))
    }
}

impl Outline {
    pub fn leaf_paths(&self) -> impl Iterator<Item = Path> {
        self.leaves.iter().map(|&id| self.layout.arena.path(id))
    }

    fn checked(&self, node: NodeId) -> PyResult<NodeId> {
        let known = (node < self.layout.arena.node_count()).then_some(node);
        known.ok_or_else(|| PyIndexError::new_err("The outline has no such node."))
    }
}

/// Numbers as NumPy reads them without a Python object for each. None becomes -1.
pub fn numbers(py: Python<'_>, all: impl IntoIterator<Item = Option<usize>>) -> Numbers<'_> {
    let bytes = |number: Option<usize>| number.map_or(-1, |n| n as i64).to_ne_bytes();
    PyByteArray::new(py, &all.into_iter().flat_map(bytes).collect::<Vec<_>>())
}
