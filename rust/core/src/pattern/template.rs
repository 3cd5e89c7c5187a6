//! The new name in a rename, whose wildcards and braces are filled from a match, in order.

use super::parse::{Piece, pieces};
use super::{Capture, Hit};
use crate::{Address, Error, Path};

pub struct Template<'a>(Form<'a>);

enum Form<'a> {
    Exact(&'a Path),
    Spelled(&'a str, Vec<Piece<'a>>),
}

impl<'a> Template<'a> {
    pub fn parse(address: &'a Address) -> Result<Self, Error> {
        Ok(Self(match address {
            Address::Exact(path) => Form::Exact(path),
            Address::Spelled(text) => {
                let pieces = pieces(text).map_err(|problem| Error::pattern(text, problem))?;
                Form::Spelled(text, pieces)
            }
        }))
    }

    /// How many captures it takes.
    pub fn blanks(&self) -> usize {
        match &self.0 {
            Form::Exact(_) => 0,
            Form::Spelled(_, all) => all.iter().filter(|p| !matches!(p, Piece::Text(_))).count(),
        }
    }

    /// The name, with its blanks filled from the first captures.
    pub fn fill(&self, captures: &[Capture]) -> Result<Path, Error> {
        match &self.0 {
            Form::Exact(keys) => Ok(Path::clone(keys)),
            Form::Spelled(text, pieces) => {
                fill(pieces, captures).map_err(|problem| Error::pattern(text, problem))
            }
        }
    }

    /// Where `path` goes: its matched start gets the new name, and the rest follows.
    pub fn apply(&self, path: &Path, hit: &Hit) -> Result<Path, Error> {
        let mut target = self.fill(&hit.captures)?;
        target.extend(path.below(hit.segments));
        Ok(target)
    }
}

fn fill(pieces: &[Piece<'_>], captures: &[Capture]) -> Result<Path, &'static str> {
    let mut captures = captures.iter();
    let mut next = || {
        let problem = "has more wildcards and braces than the old name, so one has no value";
        captures.next().ok_or(problem)
    };
    let mut text = String::new();
    for piece in pieces {
        text.push_str(match piece {
            Piece::Text(plain) => plain,
            Piece::Stars(_) => &next()?.text,
            Piece::Braces(choices) => match next()?.choice {
                _ if choices.iter().any(|choice| choice.contains(['*', '{'])) => {
                    return Err("is a new name, so its braces can hold only plain text");
                }
                Some((taken, of)) if of == choices.len() => choices[taken],
                _ => {
                    return Err("needs, for its braces, braces of as many choices in the old name");
                }
            },
        });
    }
    // A wildcard that stood for nothing leaves no segment.
    Ok(text.split('/').filter(|key| !key.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pattern;
    use crate::testing::path;

    fn renamed(old: &str, new: &str, dotted: &str) -> Result<Path, Error> {
        let hit = Pattern::parse(old)?.hit(&path(dotted)).unwrap();
        Template::parse(&Address::Spelled(new.into()))?.apply(&path(dotted), &hit)
    }

    #[test]
    fn captures_carry_over_and_the_rest_follows() {
        for (old, new, before, after) in [
            ("layer_*", "blocks/*", "layer_3.a/b.w", "blocks.3.a/b.w"),
            ("{q,k}", "{query,key}", "k.w", "key.w"),
            ("{q,k}", "attn/*", "k", "attn.k"),
            ("**/old", "**/new", "old.w", "new.w"),
            ("mlp", "net", "mlp/~/lin.w", "net.~/lin.w"),
            ("params", "", "params.w", "w"),
        ] {
            assert_eq!(renamed(old, new, before), Ok(path(after)));
        }
    }

    #[test]
    fn a_wildcard_without_a_value_is_refused() {
        assert!(renamed("a", "*", "a").is_err());
        assert!(renamed("*", "{x,y}", "a").is_err());
        assert!(renamed("{a,b,c}", "{x,y}", "a").is_err());
    }
}
