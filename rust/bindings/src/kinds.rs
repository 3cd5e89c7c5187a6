//! Sorting leaves by their types, so that Python looks at one of each. No value is read.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict};
use std::collections::HashMap;

use crate::jax::Object;
use crate::outline::numbers;

#[pyfunction]
pub fn kinds<'py>(
    py: Python<'py>,
    leaves: Vec<Object<'py>>,
) -> PyResult<(Bound<'py, PyByteArray>, Vec<Object<'py>>)> {
    let (by_value, mut firsts) = (PyDict::new(py), Vec::new());
    // JAX's arrays of one type share one `aval`. Each is held, so that its address stays its own.
    let mut by_address: HashMap<(usize, usize), (usize, Object<'py>)> = HashMap::new();
    let mut groups = Vec::with_capacity(leaves.len());
    for leaf in &leaves {
        let aval = leaf.getattr_opt(intern!(py, "aval"))?;
        let typed = aval.as_ref().unwrap_or(leaf);
        let address = (leaf.get_type_ptr() as usize, typed.as_ptr() as usize);
        if let Some(&(group, _)) = by_address.get(&address) {
            groups.push(Some(group));
            continue;
        }
        let own = |name| typed.getattr_opt(name);
        let key = (
            leaf.get_type(),
            &aval,
            own(intern!(py, "shape"))?,
            own(intern!(py, "dtype"))?,
            own(intern!(py, "weak_type"))?,
            own(intern!(py, "sharding"))?,
        )
            .into_pyobject(py)?;
        let group = match by_value.get_item(&key)? {
            Some(group) => group.extract()?,
            None => {
                by_value.set_item(&key, firsts.len())?;
                firsts.push(leaf.clone());
                firsts.len() - 1
            }
        };
        by_address.insert(address, (group, typed.clone()));
        groups.push(Some(group));
    }
    Ok((numbers(py, groups), firsts))
}
