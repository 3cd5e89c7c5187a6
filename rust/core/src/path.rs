//! A place in a tree.
//!
//! A path has *keys* and *segments*. They differ when a key contains `/`: the keys
//! `("mlp/linear", "w")` are three segments. Patterns see segments only.

use std::fmt;

/// The keys from the root, stored as their joined spelling.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Path {
    text: String,
    key_ends: Vec<usize>,
}

/// How a user names one place.
#[derive(Clone, Debug)]
pub enum Address {
    /// Keys joined by `/`, which more than one place may share.
    Spelled(String),
    Exact(Path),
}

impl Path {
    /// Reads each segment of `text` as a key. The empty text is the root.
    pub fn split(text: &str) -> Self {
        if text.is_empty() {
            return Self::default();
        }
        text.split('/').collect()
    }

    pub fn push(&mut self, key: &str) {
        if !self.is_root() {
            self.text.push('/');
        }
        self.text.push_str(key);
        self.key_ends.push(self.text.len());
    }

    pub fn is_root(&self) -> bool {
        self.key_ends.is_empty()
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.key_ends.len()).map(|i| {
            let start = if i == 0 { 0 } else { self.key_ends[i - 1] + 1 };
            &self.text[start..self.key_ends[i]]
        })
    }

    pub fn segments(&self) -> impl Iterator<Item = &str> {
        self.keys().flat_map(|key| key.split('/'))
    }

    /// The spelling of the root, of the first segment, of the first two, and so on.
    pub fn prefixes(&self) -> impl Iterator<Item = &str> {
        let inner = self.text.match_indices('/').map(|(i, _)| &self.text[..i]);
        let whole = (!self.is_root()).then_some(self.text());
        std::iter::once("").chain(inner).chain(whole)
    }

    /// The keys after the first `segments` segments. A key that is cut gives its remainder.
    pub fn below(&self, mut segments: usize) -> impl Iterator<Item = &str> {
        self.keys().filter_map(move |mut key| {
            while segments > 0 {
                segments -= 1;
                key = key.split_once('/')?.1;
            }
            Some(key)
        })
    }
}

impl<S: AsRef<str>> Extend<S> for Path {
    fn extend<I: IntoIterator<Item = S>>(&mut self, keys: I) {
        keys.into_iter().for_each(|key| self.push(key.as_ref()));
    }
}

impl<S: AsRef<str>> FromIterator<S> for Path {
    fn from_iter<I: IntoIterator<Item = S>>(keys: I) -> Self {
        let mut path = Self::default();
        path.extend(keys);
        path
    }
}

/// Shows the keys as a Python tuple.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys: Vec<_> = self.keys().map(|key| format!("'{key}'")).collect();
        let comma = if keys.len() == 1 { "," } else { "" };
        write!(f, "({}{comma})", keys.join(", "))
    }
}

impl Address {
    /// The path that this names when no tree is there to say where keys end.
    pub fn into_path(self) -> Path {
        match self {
            Self::Spelled(text) => Path::split(&text),
            Self::Exact(path) => path,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_survive_slashes_and_emptiness() {
        let path = Path::from_iter(["", "a/b", "c"]);
        assert_eq!(path.text(), "/a/b/c");
        assert!(path.keys().eq(["", "a/b", "c"]));
        assert!(path.segments().eq(["", "a", "b", "c"]));
    }

    #[test]
    fn below_cuts_a_key_at_its_slash() {
        let path = Path::from_iter(["a/b/c", "d/e"]);
        assert!(path.below(1).eq(["b/c", "d/e"]));
        assert!(path.below(3).eq(["d/e"]));
        assert_eq!(path.below(5).count(), 0);
    }

    #[test]
    fn prefixes_start_at_the_root() {
        assert!(Path::split("a/b").prefixes().eq(["", "a", "a/b"]));
        assert!(Path::default().prefixes().eq([""]));
    }
}
