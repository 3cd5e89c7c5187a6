//! The calls into `jax.tree_util`. JAX's registry is the only one.

use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyType};
use pyo3::{PyTypeInfo, intern};

pub type Object<'py> = Bound<'py, PyAny>;

pub fn tree_util<'py>(name: &Bound<'py, PyString>) -> PyResult<Object<'py>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let py = name.py();
    let module = MODULE.get_or_try_init(py, || py.import("jax.tree_util").map(Bound::unbind))?;
    module.bind(py).getattr(name)
}

pub fn is_node(class: &Bound<'_, PyType>) -> PyResult<bool> {
    let is_tree_node = tree_util(intern!(class.py(), "is_tree_node"))?;
    is_tree_node.call1((class,))?.is_truthy()
}

/// The path entry and the value of each child. Wrong for a namedtuple that is not registered.
pub fn keyed_children<'py>(node: &Object<'py>) -> PyResult<Vec<(Object<'py>, Object<'py>)>> {
    let flatten = tree_util(intern!(node.py(), "flatten_one_level_with_keys"))?;
    let pairs = flatten.call1((node,))?.get_item(0)?;
    pairs.try_iter()?.map(|pair| pair?.extract()).collect()
}

/// A node's children, and the treedef that puts others in their place.
pub fn one_level<'py>(node: &Object<'py>) -> PyResult<(Vec<Object<'py>>, Object<'py>)> {
    let flatten = tree_util(intern!(node.py(), "tree_flatten"))?;
    flatten.call1((node, BelowRoot::default()))?.extract()
}

/// Whether JAX treats this namedtuple field by field, and not through hooks of its own.
pub fn is_plain_namedtuple(node: &Object<'_>) -> PyResult<bool> {
    // A registered class has the same static data in both places. A plain one does not.
    let flatten = tree_util(intern!(node.py(), "flatten_one_level"))?;
    if !flatten.call1((node,))?.get_item(1)?.is(node.get_type()) {
        return Ok(false);
    }
    let data = one_level(node)?.1.call_method0("node_data")?;
    Ok(data.get_item(1)?.is_none())
}

/// The key in a path entry, and whether it is a name rather than a position.
pub fn entry_key<'py>(entry: &Object<'py>) -> PyResult<(Object<'py>, bool)> {
    let py = entry.py();
    if !PyString::is_type_of(entry) {
        for (class, attribute, named) in [
            (intern!(py, "GetAttrKey"), intern!(py, "name"), true),
            (intern!(py, "DictKey"), intern!(py, "key"), true),
            (intern!(py, "SequenceKey"), intern!(py, "idx"), false),
            (intern!(py, "FlattenedIndexKey"), intern!(py, "key"), false),
        ] {
            if entry.is_instance(&tree_util(class)?)? {
                return Ok((entry.getattr(attribute)?, named));
            }
        }
    }
    Ok((entry.clone(), true))
}

/// An `is_leaf` that is false the first time only. Identity would not do: a node may hold itself.
#[pyclass(frozen)]
#[derive(Default)]
struct BelowRoot(AtomicBool);

#[pymethods]
impl BelowRoot {
    fn __call__(&self, _node: &Object<'_>) -> bool {
        self.0.swap(true, Ordering::Relaxed)
    }
}
