//! A quick look into a subtree, to show that a lookup by name need not walk it.
//!
//! Nearly all of an optimizer's state is plain containers of arrays that no lookup is after. This
//! loop passes over them several times faster than the walk, as it records and sorts nothing.

use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyString, PyTuple};
use pyo3::{Borrowed, ffi};

use crate::classes::{Classes, Kind};
use crate::jax::Object;

/// How deep one look goes, which bounds both the stack and how often a node is looked at.
pub const SKIM_DEPTH: usize = 8;

pub struct Skim<'a> {
    pub classes: &'a Classes,
    pub names: &'a [String],
    /// How many more nodes may be looked at.
    pub budget: usize,
}

impl Skim<'_> {
    /// True if nothing within `node` has one of the names. False if that is not plain to see.
    #[inline]
    pub fn is_barren(&mut self, node: &Object<'_>, depth: usize) -> bool {
        let Some(class) = self.classes.known(node).filter(|_| self.budget > 0) else {
            return false;
        };
        self.budget -= 1;
        match class.kind {
            Kind::Leaf | Kind::None => true,
            _ if depth == 0 => false,
            Kind::Dict => self.dict_is_barren(node, depth - 1),
            Kind::List | Kind::Tuple | Kind::NamedTuple => {
                let mut own = class.tuple_name.iter().chain(&class.fields);
                !own.any(|name| self.wants(name)) && self.items_are_barren(node, depth - 1)
            }
            Kind::Wrapper | Kind::Custom => false,
        }
    }

    fn wants(&self, key: &str) -> bool {
        self.names.iter().any(|name| name == key)
    }

    fn items_are_barren(&mut self, node: &Object<'_>, depth: usize) -> bool {
        if let Ok(list) = node.cast_exact::<PyList>() {
            return list.iter().all(|item| self.is_barren(&item, depth));
        }
        (node.cast::<PyTuple>())
            .is_ok_and(|tuple| tuple.iter_borrowed().all(|v| self.is_barren(&v, depth)))
    }

    fn dict_is_barren(&mut self, dict: &Object<'_>, depth: usize) -> bool {
        let (py, mut position) = (dict.py(), 0);
        let (mut key, mut value) = (null_mut(), null_mut());
        // SAFETY: `dict` is a dict, and it keeps its entries alive for as long as no Python code
        // runs. The GIL is held, and none runs here, unless `to_str` fails; and then every level
        // returns without touching an entry again. PyO3's iterator would count references instead,
        // which under abi3 takes most of the time.
        while unsafe { ffi::PyDict_Next(dict.as_ptr(), &mut position, &mut key, &mut value) } != 0 {
            let [key, value] = [key, value].map(|p| unsafe { Borrowed::from_ptr(py, p) });
            let unwanted = (key.cast_exact::<PyString>())
                .is_ok_and(|key| key.to_str().is_ok_and(|key| !self.wants(key)));
            if !(unwanted && self.is_barren(&value, depth)) {
                return false;
            }
        }
        true
    }
}
