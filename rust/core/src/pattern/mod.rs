//! Patterns: `*` within a segment, `**` for any number of segments, and `{a,b}`.
//!
//! Braces are expanded first, within limits. Each expansion is then a row of segments, and matching
//! tracks the set of places that it may have reached in those rows, so it never backtracks far.

mod capture;
mod parse;
mod template;
mod wild;

pub use capture::{Capture, Hit};
pub use template::Template;

use parse::{Expansion, Segment};

use crate::Error;

pub struct Pattern {
    expansions: Vec<Expansion>,
}

/// Pairs of an expansion and how many of its segments are matched, in ascending order.
pub(crate) type States = Vec<(usize, usize)>;

impl Pattern {
    pub fn parse(text: &str) -> Result<Self, Error> {
        parse::expand(text).map(|expansions| Self { expansions })
    }

    pub(crate) fn start(&self) -> States {
        let mut states = States::new();
        (0..self.expansions.len()).for_each(|row| self.enter(&mut states, row, 0));
        states
    }

    /// Reads the segments of one key, and stops early at a match.
    pub(crate) fn after_key(&self, states: &States, key: &str) -> States {
        let mut segments = key.split('/');
        let mut states = self.after(states, segments.next().unwrap_or(""));
        for segment in segments {
            if self.accepted(&states).is_some() {
                break;
            }
            states = self.after(&states, segment);
        }
        states
    }

    /// The first expansion that is matched to its end.
    pub(crate) fn accepted(&self, states: &States) -> Option<usize> {
        let done = |&&(row, at): &&(usize, usize)| at == self.expansions[row].segments.len();
        states.iter().find(done).map(|&(row, _)| row)
    }

    /// For each expansion, the segments that have no wildcard.
    pub fn literals(&self) -> impl Iterator<Item = impl Iterator<Item = &str>> {
        let rows = self.expansions.iter();
        rows.map(|row| row.segments.iter().filter_map(Segment::literal))
    }

    /// For each expansion, the text of its segments.
    pub(crate) fn spellings(&self) -> impl Iterator<Item = Vec<&str>> {
        let rows = self.expansions.iter();
        rows.map(|row| row.segments.iter().map(Segment::text).collect())
    }

    fn after(&self, states: &States, text: &str) -> States {
        let mut next = States::new();
        for &(row, at) in states {
            match self.expansions[row].segments.get(at) {
                Some(Segment::Deep) => self.enter(&mut next, row, at),
                Some(segment) if segment.matches(text) => self.enter(&mut next, row, at + 1),
                _ => {}
            }
        }
        next
    }

    /// Adds a state, and those after it that `**` reaches by matching nothing.
    fn enter(&self, states: &mut States, row: usize, mut at: usize) {
        // States arrive in order, so one that is not past the last is already there.
        while states.last() < Some(&(row, at)) {
            states.push((row, at));
            if let Some(Segment::Deep) = self.expansions[row].segments.get(at) {
                at += 1;
            }
        }
    }
}
