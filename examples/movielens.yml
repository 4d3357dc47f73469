# MovieLens-1M as an ad log: a movie is the ad, and a rating of 4 or 5 is a click.
# GME_DATA is the folder that holds ml-1m/, from https://grouplens.org/datasets/movielens/1m/
# (GroupLens Research; Harper and Konstan, 2015).
warehouse: warehouse-movielens
impressions:
  path: ${GME_DATA}/ml-1m/ratings.dat
  delimiter: "::"
  columns: [user_id, movie_id, rating, timestamp]
  ad_id: movie_id
  time: {column: timestamp, format: epoch_seconds}
  label: {column: rating, at_least: 4}
  features: {user_id: category}
ads:
  path: ${GME_DATA}/ml-1m/movies.dat
  delimiter: "::"
  encoding: latin-1
  columns: [movie_id, title, genres]
  id: movie_id
  attributes:
    year: {type: category, sql: "substring(title, -5, 4)"}
    title: {type: text, sql: "left(title, length(title) - 6)", max_values: 5}
    genres: {type: list, separator: "|", max_values: 5}
users:
  path: ${GME_DATA}/ml-1m/users.dat
  delimiter: "::"
  columns: [user_id, gender, age, occupation, zip]
  id: user_id
  features: {gender: category, age: category, occupation: category}
split: {threshold: 300}
gates: {min_volume_ratio: 0.01} # ratings come in bursts, unlike ad traffic
