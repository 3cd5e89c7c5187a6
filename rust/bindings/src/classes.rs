//! What kind of node each Python type is.
//!
//! A table lasts for one walk, because a type may be registered at any time.

use std::collections::HashMap;

use graftax_core::{ClassId, MAX_DEPTH};
use pyo3::exceptions::{PyRecursionError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple, PyType};

use crate::arguments::key_text;
use crate::jax::{self, Object};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Leaf,
    None,
    Dict,
    List,
    Tuple,
    NamedTuple,
    /// A Flax NNX variable, which stands around its value and adds nothing to the path.
    Wrapper,
    /// Any other node, reached through JAX's registry.
    Custom,
}

pub struct Class {
    pub object: Py<PyType>,
    pub kind: Kind,
    /// The name of a namedtuple class, registered or not.
    pub tuple_name: Option<String>,
    /// The fields of a `Kind::NamedTuple`.
    pub fields: Vec<String>,
}

/// How many types are searched in a row, which for a few is faster than hashing.
const FEW: usize = 16;

#[derive(Default)]
pub struct Classes {
    pub all: Vec<Class>,
    few: Vec<usize>,
    others: HashMap<usize, ClassId>,
}

impl Classes {
    /// The class of `node`, if its type was met before. Runs no Python code.
    #[inline]
    pub fn known(&self, node: &Object<'_>) -> Option<&Class> {
        self.known_id(node).map(|id| &self.all[id])
    }

    #[inline]
    pub fn of(&mut self, node: &Object<'_>) -> PyResult<ClassId> {
        self.known_id(node).map_or_else(|| self.add(node), Ok)
    }

    #[inline]
    fn known_id(&self, node: &Object<'_>) -> Option<ClassId> {
        let address = node.get_type_ptr() as usize;
        let position = self.few.iter().rposition(|&known| known == address);
        position.or_else(|| self.others.get(&address).copied())
    }

    fn add(&mut self, node: &Object<'_>) -> PyResult<ClassId> {
        let class = classify(node)?;
        let address = class.object.as_ptr() as usize;
        let id = self.all.len();
        self.all.push(class);
        if id < FEW {
            self.few.push(address);
        } else {
            self.others.insert(address, id);
        }
        Ok(id)
    }

    /// Takes the wrappers off `node`, hands each to `removed`, and returns the class within.
    #[inline]
    pub fn unwrap<'py>(
        &mut self,
        node: &mut Object<'py>,
        mut removed: impl FnMut(Object<'py>),
    ) -> PyResult<ClassId> {
        for _ in 0..=MAX_DEPTH {
            let class = self.of(node)?;
            if self.all[class].kind != Kind::Wrapper {
                return Ok(class);
            }
            let Ok([(_, value)]) = <[_; 1]>::try_from(jax::keyed_children(node)?) else {
                return Err(PyValueError::new_err("A variable must hold one value."));
            };
            removed(std::mem::replace(node, value));
        }
        Err(PyRecursionError::new_err("A variable contains itself."))
    }
}

fn classify(node: &Object<'_>) -> PyResult<Class> {
    let object = node.get_type();
    let (mut tuple_name, mut fields) = (None, Vec::new());
    let kind = if node.is_exact_instance_of::<PyDict>() {
        Kind::Dict
    } else if node.is_exact_instance_of::<PyList>() {
        Kind::List
    } else if node.is_exact_instance_of::<PyTuple>() {
        Kind::Tuple
    } else if node.is_none() {
        Kind::None
    } else if node.is_instance_of::<PyTuple>() && object.hasattr("_fields")? {
        tuple_name = Some(object.name()?.to_string());
        if jax::is_plain_namedtuple(node)? {
            for field in object.getattr("_fields")?.try_iter()? {
                fields.push(key_text(&field?)?.into_owned());
            }
            Kind::NamedTuple
        } else {
            Kind::Custom
        }
    } else if !jax::is_node(&object)? {
        Kind::Leaf
    } else if is_nnx_variable(&object)? {
        Kind::Wrapper
    } else {
        Kind::Custom
    };
    Ok(Class {
        object: object.unbind(),
        kind,
        tuple_name,
        fields,
    })
}

/// Goes by name, so that Flax is never imported.
fn is_nnx_variable(class: &Bound<'_, PyType>) -> PyResult<bool> {
    for base in class.mro() {
        let base = base.cast_into::<PyType>()?;
        if base.name()? == "Variable" && base.module()?.to_str()?.starts_with("flax.nnx") {
            return Ok(true);
        }
    }
    Ok(false)
}
