//! Following recorded nodes down a Python tree, and checking each one on the way.

use graftax_core::{NodeId, ROOT};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::arguments::key_text;
use crate::classes::{Classes, Kind};
use crate::jax::{self, Object};
use crate::walk::Layout;

/// A dict up to this size has all its keys checked. In a larger one, that would cost too much.
const SMALL_DICT: usize = 64;

/// A node of the Python tree.
pub struct Found<'py> {
    pub node: Object<'py>,
    /// The variables around it, the outermost first.
    pub wrappers: Vec<Object<'py>>,
    /// A custom node's children.
    children: Vec<Object<'py>>,
}

/// Some nodes of a Python tree and all their ancestors, in flatten order.
pub struct Descent<'a, 'py> {
    pub layout: &'a Layout,
    pub ids: Vec<NodeId>,
    pub found: Vec<Found<'py>>,
    pub classes: Classes,
}

impl<'a, 'py> Descent<'a, 'py> {
    pub fn new(layout: &'a Layout, tree: &Object<'py>, targets: &[NodeId]) -> PyResult<Self> {
        let mut descent = Self {
            layout,
            ids: layout.arena.with_ancestors(targets),
            found: Vec::new(),
            classes: Classes::default(),
        };
        for i in 0..descent.ids.len() {
            let id = descent.ids[i];
            let node = match layout.arena.parent(id) {
                Some(parent) => descent.child(parent, id)?,
                None => tree.clone(),
            };
            let found = descent.check(id, node)?;
            descent.found.push(found);
        }
        Ok(descent)
    }

    /// Where a node stands in `ids` and `found`.
    pub fn position(&self, id: NodeId) -> usize {
        self.ids.partition_point(|&other| other < id)
    }

    /// The error for a node that is not as it was recorded.
    pub fn mismatch(&self, id: NodeId, difference: &str) -> PyErr {
        let place = match id {
            ROOT => "the root".to_owned(),
            _ => format!("'{}'", self.layout.arena.path(id).text()),
        };
        PyValueError::new_err(format!(
            "The tree's structure is not the one that was indexed: {place} {difference}. Build a \
             new PathIndex when the structure changes, and don't change a tree while it is read."
        ))
    }

    fn child(&self, parent: NodeId, id: NodeId) -> PyResult<Object<'py>> {
        let Found { node, children, .. } = &self.found[self.position(parent)];
        let rank = self.layout.arena.rank(id);
        let child = match self.layout.class(parent).kind {
            Kind::Dict => node.cast::<PyDict>()?.get_item(&self.layout.keys[id])?,
            Kind::List => node.cast::<PyList>()?.get_item(rank).ok(),
            Kind::Custom => children.get(rank).cloned(),
            _ => node.cast::<PyTuple>()?.get_item(rank).ok(),
        };
        child.ok_or_else(|| self.mismatch(id, "is missing"))
    }

    fn check(&mut self, id: NodeId, mut node: Object<'py>) -> PyResult<Found<'py>> {
        let (arena, class) = (&self.layout.arena, self.layout.class(id));
        let (mut wrappers, mut children) = (Vec::new(), Vec::new());
        if !node.get_type().is(&class.object) {
            let actual = self.classes.unwrap(&mut node, |w| wrappers.push(w))?;
            let actual = &self.classes.all[actual];
            let both_leaves = class.kind == Kind::Leaf && actual.kind == Kind::Leaf;
            if !both_leaves && !actual.object.is(&class.object) {
                let was = class.object.bind(node.py()).name()?;
                let difference = format!("has the type {}, not {was}", node.get_type().name()?);
                return Err(self.mismatch(id, &difference));
            }
        }
        let mut entries = Vec::new();
        let width = match class.kind {
            Kind::Dict => node.cast::<PyDict>()?.len(),
            Kind::List => node.cast::<PyList>()?.len(),
            Kind::Tuple | Kind::NamedTuple => node.cast::<PyTuple>()?.len(),
            Kind::Custom => {
                (entries, children) = jax::keyed_children(&node)?.into_iter().unzip();
                children.len()
            }
            Kind::Leaf | Kind::None | Kind::Wrapper => 0,
        };
        if width != self.layout.widths[id] {
            let difference = format!("has {width} children, not {}", self.layout.widths[id]);
            return Err(self.mismatch(id, &difference));
        }
        if class.kind == Kind::Custom || class.kind == Kind::Dict && width <= SMALL_DICT {
            for child in arena.children(id) {
                let present = match entries.get(arena.rank(child)) {
                    Some(entry) => key_text(&jax::entry_key(entry)?.0)? == arena.key(child),
                    None => node.contains(&self.layout.keys[child])?,
                };
                if !present {
                    return Err(self.mismatch(child, "is missing"));
                }
            }
        }
        Ok(Found {
            node,
            wrappers,
            children,
        })
    }
}
