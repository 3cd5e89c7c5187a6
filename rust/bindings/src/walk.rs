//! One pass over a Python tree, with an explicit stack, that records its structure.

use std::borrow::Cow;

use graftax_core::{Arena, ClassId, MAX_DEPTH, MAX_NODES, NewNode, NodeId, ROOT};
use pyo3::exceptions::{PyRecursionError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};

use crate::arguments::key_text;
use crate::classes::{Class, Classes, Kind};
use crate::jax::{self, Object};
use crate::skim::{SKIM_DEPTH, Skim};

/// A tree's structure, with the Python objects that are needed to follow it. It holds no leaf.
pub struct Layout {
    pub arena: Arena,
    pub classes: Vec<Class>,
    /// For each node: its key in a dict, or its path entry in a custom node.
    pub keys: Vec<Option<Py<PyAny>>>,
    /// For each node: how many children it has, recorded or not.
    pub widths: Vec<usize>,
}

impl Layout {
    pub fn class(&self, id: NodeId) -> &Class {
        &self.classes[self.arena.class(id)]
    }
}

struct Child<'py> {
    key: Option<Object<'py>>,
    value: Object<'py>,
    rank: usize,
}

/// A container whose children are still being visited.
struct Frame<'py> {
    id: NodeId,
    node: Object<'py>,
    class: ClassId,
    /// How many children were pending before its own.
    base: usize,
    wanted: bool,
}

struct Walk<'a, 'py> {
    only: Option<&'a [String]>,
    arena: Arena,
    classes: Classes,
    keys: Vec<Option<Object<'py>>>,
    widths: Vec<usize>,
    frames: Vec<Frame<'py>>,
    pending: Vec<Child<'py>>,
    seen: usize,
    skimmed: usize,
}

/// Records `tree`, and hands each recorded leaf to `on_leaf`, in flatten order.
///
/// With `only`, records just the nodes that have one of those names, as their key or as their
/// namedtuple's name, and the nodes above them.
pub fn walk<'py>(
    tree: &Object<'py>,
    only: Option<&[String]>,
    mut on_leaf: impl FnMut(Object<'py>),
) -> PyResult<Layout> {
    let mut walk = Walk {
        only,
        arena: Arena::default(),
        classes: Classes::default(),
        keys: Vec::new(),
        widths: Vec::new(),
        frames: Vec::new(),
        pending: Vec::new(),
        seen: 0,
        skimmed: 0,
    };
    walk.pending.push(Child {
        key: None,
        value: tree.clone(),
        rank: 0,
    });
    while let Some(child) = walk.pending.pop() {
        walk.visit(child, &mut on_leaf)?;
        walk.close_finished();
    }
    let keys = walk.keys.into_iter().map(|key| key.map(Bound::unbind));
    Ok(Layout {
        arena: walk.arena,
        classes: walk.classes.all,
        keys: keys.collect(),
        widths: walk.widths,
    })
}

impl<'py> Walk<'_, 'py> {
    fn visit(&mut self, mut child: Child<'py>, on_leaf: impl FnOnce(Object<'py>)) -> PyResult<()> {
        let class = self.classes.unwrap(&mut child.value, drop)?;
        let own = &self.classes.all[class];
        let (parent, (key, named)) = match self.frames.last() {
            Some(frame) => (frame.id, name(&self.classes.all[frame.class], &child)?),
            None => (ROOT, ("".into(), false)),
        };
        let wanted = self.only.is_none_or(|names| {
            let called = |name: &String| own.tuple_name.as_ref() == Some(name);
            (names.iter()).any(|name| named && *name == key || called(name))
        });
        let leaf = own.kind == Kind::Leaf;
        let id = self.arena.open(NewNode {
            parent,
            key: &key,
            named,
            rank: child.rank,
            class,
            leaf,
        });
        self.keys.push(child.key);
        self.widths.push(0);
        if leaf && wanted {
            on_leaf(child.value);
            return Ok(());
        }
        let base = self.pending.len();
        if !matches!(own.kind, Kind::Leaf | Kind::None) {
            self.check_depth(id, &child.value)?;
            self.expand(id, class, &child.value)?;
        }
        self.frames.push(Frame {
            id,
            node: child.value,
            class,
            base,
            wanted,
        });
        Ok(())
    }

    fn close_finished(&mut self) {
        let pending = self.pending.len();
        while let Some(Frame { id, wanted, .. }) = self.frames.pop_if(|f| f.base == pending) {
            if wanted || id == ROOT || self.arena.node_count() > id + 1 {
                self.arena.close(id);
            } else {
                self.arena.discard_last();
                self.keys.pop();
                self.widths.pop();
            }
        }
    }

    fn check_depth(&self, id: NodeId, node: &Object<'py>) -> PyResult<()> {
        let problem = if self.frames.iter().any(|frame| frame.node.is(node)) {
            "contains itself".to_owned()
        } else if self.frames.len() == MAX_DEPTH {
            format!("is nested deeper than the limit of {MAX_DEPTH}")
        } else {
            return Ok(());
        };
        let path = self.arena.path(id);
        let start: Vec<_> = path.keys().take(12).collect();
        let more = if path.keys().len() > 12 { "/..." } else { "" };
        Err(PyRecursionError::new_err(format!(
            "The tree {problem}, at '{}{more}'.",
            start.join("/")
        )))
    }

    /// Puts the children of `node` on the stack, the first on top.
    fn expand(&mut self, id: NodeId, class: ClassId, node: &Object<'py>) -> PyResult<()> {
        let (kind, base) = (self.classes.all[class].kind, self.pending.len());
        let mut add = |key, value| {
            let rank = self.pending.len() - base;
            self.pending.push(Child { key, value, rank });
        };
        // No Python code runs within these loops, so no container changes under its iterator.
        match kind {
            Kind::Dict => (node.cast::<PyDict>()?.iter()).for_each(|(k, v)| add(Some(k), v)),
            Kind::List => (node.cast::<PyList>()?.iter()).for_each(|v| add(None, v)),
            Kind::Custom => (jax::keyed_children(node)?.into_iter()).for_each(|(k, v)| {
                add(Some(k), v);
            }),
            _ => (node.cast::<PyTuple>()?.iter()).for_each(|v| add(None, v)),
        }
        self.widths[id] = self.pending.len() - base;
        self.seen += self.widths[id];
        if self.seen > MAX_NODES {
            return Err(PyValueError::new_err(format!(
                "The tree has more than the limit of {MAX_NODES} nodes."
            )));
        }
        if let Some(names) = self.only {
            self.drop_unwanted(class, base, names)?;
        }
        if kind == Kind::Dict {
            sort_by_key(node.py(), &mut self.pending[base..])?;
        }
        self.pending[base..].reverse();
        Ok(())
    }

    /// Drops the children that cannot lead to one of `names`, which spares sorting and visiting.
    fn drop_unwanted(&mut self, parent: ClassId, base: usize, names: &[String]) -> PyResult<()> {
        let positional = matches!(self.classes.all[parent].kind, Kind::List | Kind::Tuple);
        let depth = SKIM_DEPTH.min(MAX_DEPTH - self.frames.len() - 1);
        let mut kept = base;
        for i in base..self.pending.len() {
            let child = &self.pending[i];
            let keep = !positional && {
                let (key, _) = name(&self.classes.all[parent], child)?;
                names.iter().any(|name| *name == key)
            } || {
                self.classes.of(&child.value)?;
                let budget = MAX_NODES.saturating_sub(self.skimmed);
                let mut skim = Skim {
                    classes: &self.classes,
                    names,
                    budget,
                };
                let barren = skim.is_barren(&child.value, depth);
                self.skimmed += budget - skim.budget;
                !barren
            };
            if keep {
                self.pending.swap(kept, i);
                kept += 1;
            }
        }
        self.pending.truncate(kept);
        Ok(())
    }
}

/// How a child's key reads, and whether it is a name rather than a position.
#[inline(always)]
fn name<'a>(parent: &'a Class, child: &'a Child<'_>) -> PyResult<(Cow<'a, str>, bool)> {
    Ok(match (&child.key, parent.fields.get(child.rank)) {
        (Some(key), _) if parent.kind == Kind::Dict => (key_text(key)?, true),
        (Some(entry), _) => {
            let (key, named) = jax::entry_key(entry)?;
            (key_text(&key)?.into_owned().into(), named)
        }
        (None, Some(field)) => (field.into(), true),
        (None, None) => (child.rank.to_string().into(), false),
    })
}

/// Puts a dict's children in JAX's order, which is Python's order of the keys.
fn sort_by_key<'py>(py: Python<'py>, children: &mut [Child<'py>]) -> PyResult<()> {
    fn text<'a>(child: &'a Child<'_>) -> Option<&'a str> {
        let key = child.key.as_ref()?.cast_exact::<PyString>();
        key.ok()?.to_str().ok()
    }
    let mut previous = Some("");
    let in_order = |child| {
        let (before, now) = (previous, text(child));
        previous = now;
        before <= now
    };
    if children.len() < 2 || children.iter().all(in_order) {
        return Ok(());
    }
    if children.iter().all(|child| text(child).is_some()) {
        // UTF-8 bytes sort as Python sorts code points.
        children.sort_by(|a, b| text(a).cmp(&text(b)));
        return Ok(());
    }
    let pairs = PyList::new(py, children.iter().map(|c| (&c.key, c.rank, &c.value)))?;
    pairs.sort()?;
    for (child, sorted) in children.iter_mut().zip(pairs) {
        let (key, rank, value) = sorted.extract()?;
        let key = Some(key);
        *child = Child { key, value, rank };
    }
    Ok(())
}
