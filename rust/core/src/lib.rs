//! Paths, patterns and indexes over tree structures.
//!
//! Nothing here knows about Python or arrays. A tree's structure is an [`Arena`], a place in it is
//! a [`Path`], and a [`Pattern`] picks places. A [`Ledger`] follows paths through a model's changes.

#![forbid(unsafe_code)]

mod arena;
mod error;
mod find;
mod index;
mod ledger;
mod locate;
mod nearest;
mod path;
mod pattern;
mod select;
#[cfg(test)]
mod testing;

pub use arena::{Arena, ClassId, MAX_DEPTH, MAX_NODES, NewNode, NodeId, ROOT};
pub use error::Error;
pub use ledger::{EntryId, Ledger};
pub use nearest::nearest;
pub use path::{Address, Path};
pub use pattern::{Capture, Hit, Pattern, Template};
