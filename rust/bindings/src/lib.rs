//! The module `graftax._native`: walks and rebuilds JAX pytrees, and never reads an array.
//!
//! Any call into Python may run a user's hook, which may raise or change the tree. So children are
//! copied out of a container before anything else is called, and checked again on every descent.

mod arguments;
mod classes;
mod descent;
mod functions;
mod jax;
mod kinds;
mod ledger;
mod outline;
mod rebuild;
mod skim;
mod structure;
mod walk;

use pyo3::prelude::*;

// `skim` counts on the GIL.
#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::functions::{leaves_with_keys, nearest_paths, owners};
    #[pymodule_export]
    use crate::kinds::kinds;
    #[pymodule_export]
    use crate::ledger::{Ledger, blanks, filled};
    #[pymodule_export]
    use crate::outline::Outline;
    #[pymodule_export]
    use crate::structure::Structure;
}
