//! Reading a pattern, expanding its braces, and refusing what would cost too much.

use std::ops::Range;

use super::wild::align_text;
use crate::Error;

const MAX_BYTES: usize = 10_000;
const MAX_NESTING: usize = 16;
const MAX_EXPANSIONS: usize = 1024;
/// Counted over all expansions together.
const MAX_STARS: usize = 4096;

pub(super) enum Segment {
    Literal(String),
    Starred(String),
    Deep,
}

impl Segment {
    pub fn text(&self) -> &str {
        match self {
            Self::Literal(text) | Self::Starred(text) => text,
            Self::Deep => "**",
        }
    }

    pub fn literal(&self) -> Option<&str> {
        matches!(self, Self::Literal(_)).then(|| self.text())
    }

    pub fn matches(&self, text: &str) -> bool {
        match self {
            Self::Literal(literal) => literal == text,
            Self::Starred(glob) => align_text(glob, text, |_, _| {}),
            Self::Deep => true,
        }
    }
}

/// A piece of a pattern, outside all braces.
pub(super) enum Piece<'a> {
    Text(&'a str),
    /// `*` or `**`.
    Stars(&'a str),
    /// The choices of one pair of braces.
    Braces(Vec<&'a str>),
}

/// A wildcard or outermost pair of braces, as it stands in one expansion.
#[derive(Clone)]
pub(super) struct Group {
    pub bytes: Range<usize>,
    /// For braces, the choice taken and the number of choices.
    pub choice: Option<(usize, usize)>,
}

/// The pattern with one choice taken in each pair of braces.
pub(super) struct Expansion {
    pub segments: Vec<Segment>,
    pub groups: Vec<Group>,
}

pub(super) fn pieces(text: &str) -> Result<Vec<Piece<'_>>, String> {
    const HINT: &str = "For a key with braces in it, give a tuple of keys";
    if text.len() > MAX_BYTES {
        return Err(format!("is longer than the limit of {MAX_BYTES} bytes"));
    }
    let (mut pieces, mut choices) = (Vec::new(), Vec::new());
    let (mut start, mut depth) = (0, 0);
    for (i, byte) in text.bytes().enumerate() {
        match (byte, depth) {
            _ if i < start => {}
            (b'*', 0) => {
                let stars = if text[i..].starts_with("**") { 2 } else { 1 };
                pieces.push(Piece::Text(&text[start..i]));
                start = i + stars;
                pieces.push(Piece::Stars(&text[i..start]));
            }
            (b'{', 0) => {
                pieces.push(Piece::Text(&text[start..i]));
                (start, depth) = (i + 1, 1);
            }
            (b'{', MAX_NESTING) => {
                return Err(format!("nests braces past the limit of {MAX_NESTING}"));
            }
            (b'{', _) => depth += 1,
            (b'}', 0) => return Err(format!("has a '}}' without a '{{'. {HINT}")),
            (b',' | b'}', 1) => {
                choices.push(&text[start..i]);
                start = i + 1;
                if byte == b'}' {
                    pieces.push(Piece::Braces(std::mem::take(&mut choices)));
                    depth = 0;
                }
            }
            (b'}', _) => depth -= 1,
            _ => {}
        }
    }
    if depth > 0 {
        return Err(format!("has a '{{' without a '}}'. {HINT}"));
    }
    pieces.push(Piece::Text(&text[start..]));
    pieces.retain(|piece| !matches!(piece, Piece::Text("")));
    Ok(pieces)
}

pub(super) fn expand(text: &str) -> Result<Vec<Expansion>, Error> {
    let expansions = spell_out(text).and_then(|rows| {
        let read = |(text, groups): Row| {
            let segments = segments(&text)?;
            Ok(Expansion { segments, groups })
        };
        rows.into_iter().map(read).collect()
    });
    expansions.map_err(|problem: String| Error::pattern(text, problem))
}

type Row = (String, Vec<Group>);

fn spell_out(text: &str) -> Result<Vec<Row>, String> {
    let mut rows = vec![Row::default()];
    let mut stars = 0;
    for piece in pieces(text)? {
        let mut endings = Vec::new();
        match &piece {
            Piece::Text(text) | Piece::Stars(text) => endings.push((text.to_string(), None)),
            Piece::Braces(choices) => {
                for (i, choice) in choices.iter().enumerate() {
                    let taken = Some((i, choices.len()));
                    endings.extend(spell_out(choice)?.into_iter().map(|row| (row.0, taken)));
                    if rows.len() * endings.len() > MAX_EXPANSIONS {
                        return Err(format!(
                            "has more than the limit of {MAX_EXPANSIONS} combinations of choices. \
                             Use '*' or a compiled regular expression"
                        ));
                    }
                }
            }
        }
        let added: usize = endings.iter().map(|e| e.0.matches('*').count()).sum();
        stars = stars * endings.len() + added * rows.len();
        if stars > MAX_STARS {
            return Err(format!(
                "has more than the limit of {MAX_STARS} stars once its braces are expanded"
            ));
        }
        let count = endings.len();
        let copies = rows.into_iter().flat_map(|r| std::iter::repeat_n(r, count));
        rows = copies.collect();
        for ((text, groups), (ending, choice)) in rows.iter_mut().zip(endings.iter().cycle()) {
            if !matches!(piece, Piece::Text(_)) {
                let (bytes, choice) = (text.len()..text.len() + ending.len(), *choice);
                groups.push(Group { bytes, choice });
            }
            text.push_str(ending);
        }
    }
    Ok(rows)
}

fn segments(text: &str) -> Result<Vec<Segment>, String> {
    if text.is_empty() {
        return Ok(Vec::new());
    }
    let read = |part: &str| match part {
        "**" => Ok(Segment::Deep),
        _ if part.contains("**") => {
            Err("has '**' within a segment. Put it between slashes, as in '**/bias'".to_owned())
        }
        _ if part.contains('*') => Ok(Segment::Starred(part.to_owned())),
        _ => Ok(Segment::Literal(part.to_owned())),
    };
    text.split('/').map(read).collect()
}

#[cfg(test)]
mod tests {
    use crate::Pattern;

    fn refusal(text: &str) -> String {
        Pattern::parse(text).err().expect(text).to_string()
    }

    #[test]
    fn braces_nest_and_may_hold_slashes() {
        let pattern = Pattern::parse("{a/{b,c},d}x").unwrap();
        let rows: Vec<_> = pattern.spellings().map(|row| row.join("/")).collect();
        assert_eq!(rows, ["a/bx", "a/cx", "dx"]);
    }

    #[test]
    fn malformed_patterns_are_refused() {
        assert!(refusal("{a,b").contains("without a '}'"));
        assert!(refusal("a}").contains("without a '{'"));
        assert!(refusal("**bias").contains("within a segment"));
    }

    #[test]
    fn patterns_past_a_limit_are_refused() {
        assert!(Pattern::parse(&"{a,b}".repeat(10)).is_ok());
        assert!(refusal(&"{a,b}".repeat(11)).contains("1024 combinations"));
        assert!(refusal(&("{".repeat(17) + &"}".repeat(17))).contains("limit of 16"));
        assert!(refusal(&"a".repeat(10_001)).contains("10000 bytes"));
        assert!(refusal(&"{a,b}*".repeat(10)).contains("4096 stars"));
    }
}
