# Settings for the synthetic log of `gme demo`.
warehouse: warehouse
impressions:
  path: logs/{ds}.csv
  ad_id: ad_id
  time: ts
  label: click
  event_id: impression_id
  features: {user_id: category, position: category, device: category}
ads:
  path: ads.csv
  id: ad_id
  created: created_at
  attributes:
    brand: category
    category: category
    title: text
    tags: {type: list, separator: "|"}
    price: number
users:
  path: users.csv
  id: user_id
  features: {age: category, interest: category}
split: {threshold: 300}
