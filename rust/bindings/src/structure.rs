//! The class `Structure`: a recorded tree, whose nodes Python refers to by number.

use std::collections::HashMap;

use graftax_core::{NodeId, ROOT, Template};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::arguments::{Selector, address, key_text, value_error};
use crate::classes::Kind;
use crate::descent::Descent;
use crate::jax::{self, Object};
use crate::rebuild::{Change, rebuild};
use crate::walk::{Layout, walk};

/// Its methods are described in `_native.pyi`.
#[pyclass(frozen, module = "graftax._native")]
pub struct Structure(Layout);

type Keys<'py> = Bound<'py, PyTuple>;
type Step<'py, 'a> = (NodeId, Bound<'py, PyType>, &'a str);

#[pymethods]
impl Structure {
    #[new]
    #[pyo3(signature = (tree, only=None))]
    fn new(tree: &Object<'_>, only: Option<Vec<Object<'_>>>) -> PyResult<Self> {
        let text = |key| Ok(key_text(key)?.into_owned());
        let names = only.as_ref().map(|keys| keys.iter().map(text).collect());
        let names: Option<Vec<_>> = Option::<PyResult<_>>::transpose(names)?;
        walk(tree, names.as_deref(), drop).map(Self)
    }

    fn build_index(&self) {
        self.0.arena.build_index();
    }

    fn find(&self, key: &Object<'_>) -> PyResult<Vec<NodeId>> {
        let name = key_text(key)?;
        let called = |&id: &usize| self.0.classes[id].tuple_name.as_deref() == Some(&name);
        let classes: Vec<_> = (0..self.0.classes.len()).filter(called).collect();
        Ok(self.0.arena.find(&name, &classes))
    }

    fn names(&self) -> std::collections::BTreeSet<&str> {
        let arena = &self.0.arena;
        let named = arena.subtree(ROOT).filter(|&id| arena.is_named(id));
        let tuples = (self.0.classes.iter()).filter_map(|class| class.tuple_name.as_deref());
        named.map(|id| arena.key(id)).chain(tuples).collect()
    }

    fn locate(&self, path: &Object<'_>) -> PyResult<Option<NodeId>> {
        self.0.arena.locate(&address(path)?).map_err(value_error)
    }

    fn deepest<'py>(&self, path: &Object<'py>) -> PyResult<(NodeId, Keys<'py>)> {
        let (id, rest) = self.0.arena.deepest(&address(path)?).map_err(value_error)?;
        Ok((id, PyTuple::new(path.py(), rest.keys())?))
    }

    fn select(&self, pattern: &Object<'_>) -> PyResult<Vec<NodeId>> {
        Selector::new(pattern)?.select(&self.0.arena)
    }

    fn renamed(&self, old: &Object<'_>, new: &Object<'_>) -> PyResult<Vec<(NodeId, String)>> {
        let (selector, new) = (Selector::new(old)?, address(new)?);
        let template = Template::parse(&new).map_err(value_error)?;
        let mut moves = Vec::new();
        for id in selector.select(&self.0.arena)? {
            let path = self.0.arena.path(id);
            if let Some(hit) = selector.hit(&path)? {
                let target = template.apply(&path, &hit).map_err(value_error)?;
                moves.push((id, target.text().to_owned()));
            }
        }
        Ok(moves)
    }

    fn leaves(&self, nodes: Vec<NodeId>) -> PyResult<Vec<NodeId>> {
        let nodes = self.known(&nodes)?.iter();
        Ok(nodes.flat_map(|&id| self.0.arena.leaves(id)).collect())
    }

    fn outermost(&self, nodes: Vec<NodeId>) -> PyResult<Vec<NodeId>> {
        self.known(&nodes)?;
        Ok(self.0.arena.outermost(nodes))
    }

    fn paths(&self, nodes: Vec<NodeId>) -> PyResult<Vec<String>> {
        let text = |&id: &NodeId| self.0.arena.path(id).text().to_owned();
        Ok(self.known(&nodes)?.iter().map(text).collect())
    }

    fn steps<'py>(&self, py: Python<'py>, node: NodeId) -> PyResult<Vec<Step<'py, '_>>> {
        self.known(&[node])?;
        let mut above = ROOT;
        let step = |id| {
            let parent = std::mem::replace(&mut above, id);
            let class = self.0.class(parent).object.bind(py).clone();
            (parent, class, self.0.arena.key(id))
        };
        Ok(self.0.arena.descent(node).into_iter().map(step).collect())
    }

    fn key_paths<'py>(&self, nodes: Vec<NodeId>, field: &Object<'py>) -> PyResult<Vec<Keys<'py>>> {
        let mut entries = HashMap::new();
        for &id in &self.0.arena.with_ancestors(self.known(&nodes)?) {
            if let Some(parent) = self.0.arena.parent(id) {
                entries.insert(id, self.entry(parent, id, field)?);
            }
        }
        let path = |&id: &NodeId| {
            let descent = self.0.arena.descent(id);
            PyTuple::new(field.py(), descent.iter().map(|id| &entries[id]))
        };
        nodes.iter().map(path).collect()
    }

    #[pyo3(signature = (tree, nodes, wrapped=false))]
    fn fetch<'py>(
        &self,
        tree: &Object<'py>,
        nodes: Vec<NodeId>,
        wrapped: bool,
    ) -> PyResult<Vec<Object<'py>>> {
        let descent = Descent::new(&self.0, tree, self.known(&nodes)?)?;
        let value = |&id: &NodeId| {
            let found = &descent.found[descent.position(id)];
            let outer = found.wrappers.first().filter(|_| wrapped);
            outer.unwrap_or(&found.node).clone()
        };
        Ok(nodes.iter().map(value).collect())
    }

    fn put<'py>(
        &self,
        tree: &Object<'py>,
        values: HashMap<NodeId, Object<'py>>,
    ) -> PyResult<Object<'py>> {
        self.change(tree, values, Change::Put)
    }

    fn rework<'py>(
        &self,
        tree: &Object<'py>,
        functions: HashMap<NodeId, Object<'py>>,
    ) -> PyResult<Object<'py>> {
        self.change(tree, functions, Change::Call)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        (self.0.classes.iter()).try_for_each(|class| visit.call(&class.object))?;
        self.0.keys.iter().try_for_each(|key| visit.call(key))
    }
}

impl Structure {
    fn known<'a>(&self, nodes: &'a [NodeId]) -> PyResult<&'a [NodeId]> {
        match nodes.iter().find(|&&id| id >= self.0.arena.node_count()) {
            Some(id) => Err(PyIndexError::new_err(format!("There is no node {id}."))),
            None => Ok(nodes),
        }
    }

    fn change<'py>(
        &self,
        tree: &Object<'py>,
        objects: HashMap<NodeId, Object<'py>>,
        change: fn(Object<'py>) -> Change<'py>,
    ) -> PyResult<Object<'py>> {
        (objects.keys()).try_for_each(|&id| self.known(&[id]).map(drop))?;
        let changes = objects.into_iter().map(|(id, object)| (id, change(object)));
        rebuild(&self.0, tree, changes.collect())
    }

    /// A node's path entry as JAX gives it, except that `field` makes those of namedtuples.
    fn entry<'py>(&self, parent: NodeId, id: NodeId, field: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, arena, class) = (field.py(), &self.0.arena, self.0.class(parent));
        match (&class.tuple_name, &self.0.keys[id]) {
            (Some(name), _) if arena.is_named(id) => field.call1((name, arena.key(id))),
            (_, Some(entry)) if class.kind == Kind::Custom => Ok(entry.bind(py).clone()),
            (_, Some(key)) => jax::tree_util(intern!(py, "DictKey"))?.call1((key,)),
            (_, None) => jax::tree_util(intern!(py, "SequenceKey"))?.call1((arena.rank(id),)),
        }
    }
}
