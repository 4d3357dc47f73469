# The Upworthy Research Archive (Matias, Munger, Le Quere and Ebersole, 2021; CC BY 4.0); see docs/results.md.
warehouse: warehouse-upworthy
impressions: {path: "${GME_DATA}/upworthy/log.parquet", ad_id: ad_id, time: time, label: click}
ads:
  path: ${GME_DATA}/upworthy/ads.parquet
  created: created
  attributes: {test_id: category, image_id: category, headline: text}
