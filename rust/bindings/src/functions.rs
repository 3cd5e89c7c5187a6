//! The module's plain functions. They are described in `_native.pyi`.

use graftax_core::{ROOT, nearest};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::arguments::pattern_text;
use crate::jax::Object;
use crate::walk::walk;

type Keys<'py> = Bound<'py, PyTuple>;

#[pyfunction]
pub fn leaves_with_keys<'py>(tree: &Object<'py>) -> PyResult<(Vec<Keys<'py>>, Vec<Object<'py>>)> {
    let mut leaves = Vec::new();
    let arena = walk(tree, None, |leaf| leaves.push(leaf))?.arena;
    let strings = arena.subtree(ROOT);
    let strings: Vec<_> = (strings.map(|id| PyString::new(tree.py(), arena.key(id)))).collect();
    let keys = |id| PyTuple::new(tree.py(), arena.descent(id).iter().map(|&n| &strings[n]));
    let keys = arena.leaves(ROOT).map(keys).collect::<PyResult<_>>()?;
    Ok((keys, leaves))
}

#[pyfunction]
pub fn owners<'py>(
    prefix_tree: &Object<'py>,
    tree: &Object<'py>,
) -> PyResult<Vec<Option<(usize, Keys<'py>)>>> {
    let prefixes = walk(prefix_tree, None, drop)?.arena;
    let arena = walk(tree, None, drop)?.arena;
    let with_rest = |id, (owner, depth)| {
        let descent = arena.descent(id);
        let rest = descent.iter().skip(depth).map(|&node| arena.key(node));
        Ok((owner, PyTuple::new(tree.py(), rest)?))
    };
    (arena.leaves(ROOT).zip(prefixes.owners(&arena, ROOT)))
        .map(|(id, owner)| owner.map(|owner| with_rest(id, owner)).transpose())
        .collect()
}

#[pyfunction]
#[pyo3(signature = (pattern, paths, count=3))]
pub fn nearest_paths(
    pattern: &Object<'_>,
    paths: Vec<String>,
    count: usize,
) -> PyResult<Vec<String>> {
    let best = nearest(&pattern_text(pattern)?, &paths, count);
    Ok(best.into_iter().map(|i| paths[i].clone()).collect())
}
