//! Making a changed tree that shares everything with the old one but the changes' ancestors.

use std::collections::HashMap;

use graftax_core::{NodeId, ROOT};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::classes::Kind;
use crate::descent::Descent;
use crate::jax::{self, Object};
use crate::walk::Layout;

pub enum Change<'py> {
    /// Put this here. It wins over any change below.
    Put(Object<'py>),
    /// Put here what this function makes of the node, once the changes below are in it.
    Call(Object<'py>),
}

pub fn rebuild<'py>(
    layout: &Layout,
    tree: &Object<'py>,
    mut changes: HashMap<NodeId, Change<'py>>,
) -> PyResult<Object<'py>> {
    let arena = &layout.arena;
    let put = |(&id, change): (&NodeId, &Change)| matches!(change, Change::Put(_)).then_some(id);
    let mut targets = arena.outermost(changes.iter().filter_map(put).collect());
    targets.extend((changes.iter().filter(|&pair| put(pair).is_none())).map(|(&id, _)| id));

    let mut descent = Descent::new(layout, tree, &targets)?;
    let mut new_children = vec![Vec::new(); descent.ids.len()];
    // Children come after their parent, so going backwards finishes them first.
    while let (Some(found), Some(children)) = (descent.found.pop(), new_children.pop()) {
        let id = descent.ids[descent.found.len()];
        let mut new = match changes.remove(&id) {
            Some(Change::Put(value)) => value,
            Some(Change::Call(f)) => f.call1((refill(&descent, id, found.node, children)?,))?,
            None if id == ROOT && children.is_empty() => break,
            None => refill(&descent, id, found.node, children)?,
        };
        // A value that comes in a variable of its own replaces the old variable.
        if !found.wrappers.is_empty() {
            let class = descent.classes.of(&new)?;
            if descent.classes.all[class].kind != Kind::Wrapper {
                for wrapper in found.wrappers.iter().rev() {
                    new = unflatten(&jax::one_level(wrapper)?.1, vec![new])?;
                }
            }
        }
        match arena.parent(id) {
            Some(parent) => new_children[descent.position(parent)].push((id, new)),
            None => return Ok(new),
        }
    }
    Ok(tree.clone())
}

/// A container like `node`, with some children replaced.
fn refill<'py>(
    descent: &Descent<'_, 'py>,
    id: NodeId,
    node: Object<'py>,
    replaced: Vec<(NodeId, Object<'py>)>,
) -> PyResult<Object<'py>> {
    let (py, layout) = (node.py(), descent.layout);
    let fill = |mut children: Vec<Object<'py>>| {
        if children.len() != layout.widths[id] {
            return Err(descent.mismatch(id, "changed its number of children"));
        }
        for (child, value) in &replaced {
            children[layout.arena.rank(*child)] = value.clone();
        }
        Ok(children)
    };
    let items = || fill(node.cast::<PyTuple>()?.iter().collect());
    match layout.class(id).kind {
        _ if replaced.is_empty() => Ok(node),
        Kind::Dict => {
            let copy = node.cast::<PyDict>()?.copy()?;
            for (child, value) in &replaced {
                copy.set_item(&layout.keys[*child], value)?;
            }
            Ok(copy.into_any())
        }
        Kind::List => {
            let children = fill(node.cast::<PyList>()?.iter().collect())?;
            Ok(PyList::new(py, children)?.into_any())
        }
        Kind::Tuple => Ok(PyTuple::new(py, items()?)?.into_any()),
        Kind::NamedTuple => node.get_type().call1(PyTuple::new(py, items()?)?),
        _ => {
            let (children, treedef) = jax::one_level(&node)?;
            unflatten(&treedef, fill(children)?)
        }
    }
}

fn unflatten<'py>(treedef: &Object<'py>, children: Vec<Object<'py>>) -> PyResult<Object<'py>> {
    treedef.call_method1(intern!(treedef.py(), "unflatten"), (children,))
}
